// Optimizers, ours and the caller's.
#include <algorithm>

#include "bindings/calls.h"
#include "runtime/check.h"

using namespace fsdp;
using namespace fsdp::bindings;

namespace {

static_assert(static_cast<int>(Norm::kOne) == FSDP_NORM_ONE && static_cast<int>(Norm::kMax) == FSDP_NORM_MAX);

fsdp_status add_group(fsdp_job* job, const UpdateRule& rule, const int32_t* parameters, int32_t count) {
  return call(job, [&](JobState& state) {
    std::vector<ParameterId> listed;
    for (const int32_t id : to_span(parameters, count, "the array of parameters")) listed.push_back(ParameterId{id});
    state.add_group(rule, parameters != nullptr ? std::optional(listed) : std::nullopt);
  });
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

fsdp_status fsdp_set_lr(fsdp_job* job, int32_t group, double lr) {
  return forward(job, [&](Job& owner) { owner.set_lr(lr, group); });
}

fsdp_status fsdp_set_norm(fsdp_job* job, int32_t norm) {
  return call(job, [&](JobState& /*state*/) { job->norm = to_choice<Norm>(norm, FSDP_NORM_MAX, "the norm"); });
}

fsdp_status fsdp_step(fsdp_job* job, float max_norm, float loss_scale, float* norm) {
  return call(job, [&](JobState& state) { give_norm(state, state.step(max_norm, loss_scale, job->norm), norm); });
}

fsdp_status fsdp_zero_grad(fsdp_job* job) {
  return forward(job, [](Job& owner) { owner.zero_grad(); });
}

fsdp_status fsdp_drop_gradient(fsdp_job* job, int32_t parameter) {
  return call(job, [&](JobState& state) { state.engine().drop_grad(ParameterId{parameter}); });
}

fsdp_status fsdp_clip_grad_norm(fsdp_job* job, float max_norm, float loss_scale, float* norm) {
  return call(job,
              [&](JobState& state) { give_norm(state, state.clip_grad_norm(max_norm, loss_scale, job->norm), norm); });
}

fsdp_status fsdp_update_shards(fsdp_job* job, fsdp_update_function update, void* data) {
  return call(job, [&](JobState& state) {
    Engine& engine = state.engine();
    require_pointer(reinterpret_cast<void*>(update), "update");
    require(engine.options().offload.to != Offload::kDisk,
            "shards on disk have no address for your optimizer. Use fsdp_step, or offload to the host");
    engine.require_idle("change parameters");
    engine.complete_gradients();
    const std::vector<uint8_t> used = engine.agree_on_used();
    const auto update_one = [&](ParameterId id) {
      const ParameterShard shard = engine.shard(id);
      if (used[static_cast<size_t>(id)] == 0 || shard.weights.numel() == 0) return;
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
