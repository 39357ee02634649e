#include "model.h"

#include <torch/csrc/autograd/graph_task.h>

namespace fsdp::libtorch::detail {

Unit::Unit(Model& model, int32_t id, std::string name, const ShardOptions& options)
    : model_(model), id_(id), name_(std::move(name)), options_(options) {}

void Unit::gather(fsdp_phase phase) {
  Job& job = model_.job();
  std::ranges::for_each(parameters, &Parameter::require_not_replaced);
  job.check(fsdp_gather(job.handle(), id_, phase));
  ++model_.gathers_;
  if (gathers_++ == 0) std::ranges::for_each(parameters, &Parameter::bind);
}

void Unit::release() noexcept {
  --model_.gathers_;
  if (--gathers_ == 0) std::ranges::for_each(parameters, &Parameter::unbind);
  if (model_.job_ != nullptr) fsdp_release(model_.job_->handle(), id_);
}

int64_t Unit::version() const {
  int64_t version = 0;
  model_.job().check(fsdp_get_version(model_.job().handle(), id_, &version));
  return version;
}

void Unit::begin_backward() {
  if (model_.gathers_ == 0) model_.follow_zero_grad();
  gather(FSDP_BACKWARD);
  ++backwards_;
  ++model_.backwards_;
  model_.pass_open_ = true;
}

void Unit::abandon_backward() noexcept {
  --backwards_;
  --model_.backwards_;
  release();
}

void Unit::end_backward() {
  abandon_backward();
  if (backwards_ > 0) return;
  Job& job = model_.job();
  std::ranges::for_each(parameters, &Parameter::follow_requires_grad);
  std::ranges::for_each(parameters, &Parameter::hand_over_gradient);
  job.check(fsdp_reduce(job.handle(), id_));
  if (model_.gathers_ > 0) return;
  model_.pass_open_ = false;
  job.check(fsdp_finish_pass(job.handle()));
}

void Unit::require_backward(const std::string& parameter) const {
  if (backwards_ > 0) return;
  if (model_.summoned) throw Error("a summoned model cannot be trained. End the scope of summon_full_params first");
  throw Error("backward reached the parameter '" + parameter +
              "' without passing through a result of the call that used it, as from a loss or a state that is kept in "
              "a member, or a view of the weights that was made earlier. "
              "Return that tensor from forward or detach it, and make such views in forward");
}

Job& Model::job() const {
  if (job_ == nullptr) throw Error("a sharded model was used after its job had ended. Let the job outlive it");
  return *job_;
}

void Model::leave_job() noexcept {
  job_ = nullptr;
  for (Unit& unit : units) std::ranges::for_each(unit.parameters, &Parameter::unbind);
}

/// Autograd tells nobody of an exception, so a pass has failed if it is still open once backward is no longer running.
void Model::end_failed_pass() {
  if (!pass_open_ || torch::autograd::get_current_graph_task_id() != -1) return;
  pass_open_ = false;
  ++failed_passes_;
  for (Unit& unit : units) {
    while (unit.in_backward()) unit.abandon_backward();
  }
  job().check(fsdp_finish_pass(job().handle()));
}

void Model::require_known_tensors(const torch::nn::Module& module) const {
  for (const auto& each : module.named_parameters()) {
    if (!each->defined() || Parameter::of(*each) != nullptr) continue;
    throw Error("parameter '" + each.key() +
                "' was added or replaced after the model was sharded, so it would never learn. Change the model "
                "before fully_shard, and set values inside summon_full_params");
  }
  for (const auto& each : module.named_buffers()) {
    if (!each->defined() || buffers.holds(*each)) continue;
    throw Error("buffer '" + each.key() +
                "' was added after the model was sharded, so it would never be saved. Register it "
                "before fully_shard, or keep it in a member that is not registered");
  }
}

void Model::before_call(const torch::nn::Module& module) {
  end_failed_pass();
  if (gathers_ == 0) {
    require_known_tensors(module);
    if (!module.is_training()) settle_buffers();
  }
  buffers_may_differ_ = buffers_may_differ_ || module.is_training();
}

void Model::after_call() {
  if (gathers_ > 0) return;
  job().check(fsdp_finish_pass(job().handle()));
  for (const Unit& unit : units) {
    if (!unit.options().checkpoint_activations || unit.called || !unit.bypassed) continue;
    throw Error("module '" + unit.name() +
                "' is to checkpoint its activations, but is called as a plain module, as TransformerEncoder calls its "
                "layers. Call it through its Shardable holder, or turn checkpoint_activations off for it");
  }
}

void Model::settle_buffers() {
  if (std::exchange(buffers_may_differ_, false)) buffers.synchronize(job());
}

void Model::follow_parameters() {
  if (summoned || gathers_ > 0) return;
  for (Unit& unit : units) {
    std::ranges::for_each(unit.parameters, &Parameter::require_not_replaced);
    std::ranges::for_each(unit.parameters, &Parameter::follow_requires_grad);
  }
}

/// Makes the job forget the gradients whose tokens a module's or an optimizer's zero_grad() has reset.
void Model::follow_zero_grad() {
  bool cleared = false;
  std::vector<int32_t> without;
  for (Unit& unit : units) {
    for (Parameter& parameter : unit.parameters) cleared = parameter.notice_zero_grad() || cleared;
    for (const Parameter& parameter : unit.parameters) {
      if (!parameter.has_gradient()) without.push_back(parameter.id());
    }
  }
  if (cleared) job().check(fsdp_drop_gradients(job().handle(), without.data(), static_cast<int32_t>(without.size())));
}

void Model::before_using_state() {
  follow_parameters();
  if (!summoned) buffers.copy_to_job();
}

void Model::before_using_gradients() {
  end_failed_pass();
  follow_parameters();
  if (!summoned && gathers_ == 0) follow_zero_grad();
}

void Model::before_step() {
  if (summoned) return;  // The job refuses the step.
  buffers_may_differ_ = false;
  buffers.synchronize(job());
}

void Model::after_zero_grad() {
  end_failed_pass();
  for (Unit& unit : units) std::ranges::for_each(unit.parameters, &Parameter::forget_gradient);
}

void require_whole(const torch::nn::Module& module, const char* action) {
  for (const Tensor& tensor : module.parameters()) {
    const Parameter* parameter = Parameter::of(tensor);
    if (parameter == nullptr || parameter->summoned()) continue;
    throw Error(std::string(action) + " needs the whole of the sharded parameter '" + parameter->name() +
                "'. Call it inside summon_full_params, or use the job's checkpoints and exports");
  }
}

}  // namespace fsdp::libtorch::detail
