// Optimizers, ours and the caller's.
#include <algorithm>

#include "bindings/calls.h"
#include "runtime/check.h"
#include "sharding/update_rule.h"

using namespace fsdp;
using namespace fsdp::bindings;

namespace {

static_assert(static_cast<int>(Norm::kOne) == FSDP_NORM_ONE && static_cast<int>(Norm::kMax) == FSDP_NORM_MAX);

/// Returns the group's number.
int32_t add_group(JobState& state, const UpdateRule& rule, const int32_t* parameters, int32_t count) {
  const std::vector<ParameterId> listed = to_parameters(state.engine(), parameters, count);
  state.add_group(rule, parameters != nullptr ? std::optional(listed) : std::nullopt);
  return static_cast<int32_t>(state.optimizer().rules().size()) - 1;
}

fsdp_status add_group(fsdp_job* job, const UpdateRule& rule, const int32_t* parameters, int32_t count) {
  return call_after(&JobHooks::before_using_state, job,
                    [&](JobState& state) { add_group(state, rule, parameters, count); });
}

/// The rule of an fsdp_optimizer. Its callback sees real values only, and so neither made-up ones nor a dry run's.
struct CallersRule {
  std::string settings() const { return fmt::format("{}", lr); }

  void update(const RuleArguments& arguments) const {
    const Device& device = arguments.on.backend.device();
    if (!arguments.parameter || device.dry()) return;
    const auto show = [&](const Tensor& tensor) { return to_dlpack(device, tensor, tensor.shape()); };
    std::vector<DLTensor> state(arguments.state.size());
    std::ranges::transform(arguments.state, state.begin(), show);
    const fsdp_range range{static_cast<int32_t>(*arguments.parameter),
                           arguments.first,
                           arguments.step,
                           lr,
                           show(arguments.weight),
                           show(arguments.grad),
                           state.data()};
    const int32_t result = callback(data, &range);
    require(result == 0, "your update of parameter {} returned {}", range.parameter, result);
  }

  double lr;
  decltype(fsdp_optimizer::update) callback;
  void* data;
};

UpdateRule to_rule(const fsdp_optimizer& optimizer) {
  require_pointer(reinterpret_cast<void*>(optimizer.update), "the optimizer's update");
  std::vector<std::string> names;
  for (const char* name : to_span(optimizer.state_names, optimizer.state_count, "the array of state names")) {
    names.push_back(to_text(name, "the name of a state"));
  }
  return RuleAccess::on_tensors(CallersRule{optimizer.lr, optimizer.update, optimizer.data},
                                to_text(optimizer.name, "the optimizer's name"), std::move(names));
}

/// A caller who does not ask for the norm does not wait for the device.
void give_norm(const JobState& state, const Tensor& norm, float* to) {
  if (to != nullptr) *to = to_host<float>(state.device(), norm).front();
}

}  // namespace

fsdp_status fsdp_add_adamw(fsdp_job* job, const int32_t* parameters, int32_t count, double lr, double beta1,
                           double beta2, double epsilon, double weight_decay) {
  return add_group(job, AdamW{lr, beta1, beta2, epsilon, weight_decay}, parameters, count);
}

fsdp_status fsdp_add_sgd(fsdp_job* job, const int32_t* parameters, int32_t count, double lr, double momentum,
                         double weight_decay) {
  return add_group(job, Sgd{lr, momentum, weight_decay}, parameters, count);
}

fsdp_status fsdp_add_optimizer(fsdp_job* job, const int32_t* parameters, int32_t count, const fsdp_optimizer* optimizer,
                               int32_t* group) {
  constexpr size_t kFirstSize = offsetof(fsdp_optimizer, data) + sizeof(void*);
  return call_after(&JobHooks::before_using_state, job, [&](JobState& state) {
    const int32_t added =
        add_group(state, to_rule(read_sized(optimizer, kFirstSize, "fsdp_optimizer")), parameters, count);
    if (group != nullptr) *group = added;
  });
}

fsdp_status fsdp_set_lr(fsdp_job* job, int32_t group, double lr) {
  return forward(job, [&](Job& owner) { owner.set_lr(lr, group); });
}

fsdp_status fsdp_set_norm(fsdp_job* job, int32_t norm) {
  return call(job, [&](JobState& /*state*/) { job->norm = to_choice<Norm>(norm, FSDP_NORM_MAX, "the norm"); });
}

fsdp_status fsdp_step(fsdp_job* job, float max_norm, float loss_scale, float* norm) {
  return call_step(job, [&](JobState& state) { give_norm(state, state.step(max_norm, loss_scale, job->norm), norm); });
}

fsdp_status fsdp_step_groups(fsdp_job* job, const int32_t* groups, int32_t count, float max_norm, float loss_scale,
                             float* norm) {
  return call_step(job, [&](JobState& state) {
    require(count != 0, "no groups were given. To update all, call fsdp_step");
    give_norm(state, state.step(max_norm, loss_scale, job->norm, to_span(groups, count, "the array of groups")), norm);
  });
}

fsdp_status fsdp_zero_grad(fsdp_job* job) {
  return forward(job, [](Job& owner) { owner.zero_grad(); });
}

fsdp_status fsdp_drop_gradients(fsdp_job* job, const int32_t* parameters, int32_t count) {
  return call(job,
              [&](JobState& state) { state.engine().drop_grads(to_parameters(state.engine(), parameters, count)); });
}

fsdp_status fsdp_clip_grad_norm(fsdp_job* job, float max_norm, float loss_scale, float* norm) {
  return call_after(&JobHooks::before_using_gradients, job, [&](JobState& state) {
    give_norm(state, state.clip_grad_norm(max_norm, loss_scale, job->norm), norm);
  });
}

fsdp_status fsdp_update_shards(fsdp_job* job, fsdp_update_function update, void* data) {
  return call_step(job, [&](JobState& state) {
    Engine& engine = state.engine();
    require_pointer(reinterpret_cast<void*>(update), "update");
    require(engine.options().offload.to != Offload::kDisk,
            "shards on disk have no address for your optimizer. Give it to fsdp_add_optimizer, or offload to the host");
    engine.require_idle("change parameters");
    engine.require_own_weights("take a step");
    engine.complete_gradients();
    const std::vector<uint8_t> used = engine.agree_on_used();
    const auto update_one = [&](ParameterId id) {
      if (used[static_cast<size_t>(id)] == 0) return;
      const ParameterShard shard = engine.shard(id);
      engine.note_update(engine.unit_of(id));
      if (shard.weights.numel() == 0) return;
      const DLTensor weights = to_dlpack(state.device(), shard.weights, shard.weights.shape());
      const DLTensor gradients = to_dlpack(state.device(), shard.grads, shard.grads.shape());
      const int32_t result = update(data, static_cast<int32_t>(id), shard.first, &weights, &gradients);
      require(result == 0, "your update of '{}' returned {}", engine.spec(id).name, result);
    };
    try {
      engine.update_shards([&] { std::ranges::for_each(engine.parameters(), update_one); });
    } catch (const std::exception& error) {
      state.communicator().abort(error.what());  // Some shards are a step behind the others.
      throw;
    }
    engine.set_step(engine.step() + 1);
  });
}
