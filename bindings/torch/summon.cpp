#include "model.h"

namespace fsdp::libtorch {

struct FullParams::State {
  State() = default;
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State() {
    try {
      if (model) end(false);
    } catch (const std::exception&) {
      return;  // A buffer has changed its shape, which the next step reports.
    }
  }

  /// Returns the job's answer, so that a destructor can ignore it.
  fsdp_status end(bool write_back) {
    const std::shared_ptr<detail::Model> ending = std::move(model);
    ending->summoned = false;
    for (detail::Unit* unit : units) std::ranges::for_each(unit->parameters, &detail::Parameter::unsummon);
    const fsdp_status status = fsdp_end_summon(job->handle(), write_back ? 1 : 0);
    if (!write_back) ending->buffers.copy_from_job();
    return status;
  }

  std::shared_ptr<detail::Model> model;  // It is null unless its units are summoned.
  Job* job = nullptr;
  std::vector<detail::Unit*> units;
  bool writeback = false;
  int exceptions_at_birth = std::uncaught_exceptions();
};

FullParams::FullParams(const std::vector<torch::Tensor>& parameters, const SummonOptions& options)
    : state_(std::make_unique<State>()) {
  std::vector<detail::Unit*>& units = state_->units;
  std::vector<int32_t> ids;
  for (const torch::Tensor& tensor : parameters) {
    const detail::Parameter* parameter = detail::Parameter::of(tensor);
    if (parameter == nullptr || std::ranges::count(units, &parameter->unit()) > 0) continue;
    ids.push_back(units.emplace_back(&parameter->unit())->id());
    if (&units.back()->model() != &units.front()->model()) {
      throw Error("these parameters belong to several sharded models. Summon each model by itself");
    }
  }
  if (units.empty()) return;  // What is not sharded is whole already.

  const c10::InferenceMode ordinary_tensors(false);
  detail::Model& model = units.front()->model();
  Job& job = model.job();
  model.settle_buffers();
  model.before_using_state();
  job.check(fsdp_summon(job.handle(), ids.data(), static_cast<int32_t>(ids.size())));
  state_->job = &job;
  state_->model = model.shared_from_this();
  state_->writeback = options.writeback;
  model.summoned = true;
  for (detail::Unit* unit : units) std::ranges::for_each(unit->parameters, &detail::Parameter::summon);
}

FullParams::~FullParams() noexcept(false) {
  if (!state_->model || !state_->writeback || std::uncaught_exceptions() > state_->exceptions_at_birth) return;
  const c10::InferenceMode ordinary_tensors(false);
  const torch::NoGradGuard no_grad;
  Job& job = state_->model->job();
  for (const detail::Unit* unit : state_->units) {
    for (const detail::Parameter& parameter : unit->parameters) {
      detail::broadcast(job, parameter.collect_edits(), parameter.name().c_str());
    }
  }
  state_->model->buffers.synchronize(job, detail::Buffers::Statistics::kRankZero);
  job.check(state_->end(true));
}

}  // namespace fsdp::libtorch
