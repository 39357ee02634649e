// Optimizers, ours and the caller's.
#include <cmath>
#include <limits>

#include "bindings/arguments.h"
#include "bindings/guest.h"
#include "collectives/agreement.h"
#include "runtime/check.h"

using namespace fsdp;
using namespace fsdp::bindings;

namespace {

void add_group(Guest& guest, const UpdateRule& rule, const int32_t* parameters, int32_t count) {
  require(!guest.started, "the optimizer cannot take a group after a step or a load. Add all groups before those");
  guest.engine.require_idle("add a group to the optimizer");
  require(!guest.engine.parameters().empty(), "the optimizer has no parameters to update. Add the units first");
  ParameterGroup group{rule};
  for (const int32_t id : to_span(parameters, count, "the array of parameters"))
    group.parameters.push_back(ParameterId{id});
  if (parameters == nullptr) {
    group.parameters = guest.engine.parameters();
    std::erase_if(group.parameters, [&](ParameterId id) { return guest.optimizer && guest.optimizer->rule(id); });
    std::erase_if(group.parameters, [&](ParameterId id) { return !guest.engine.spec(id).trainable; });
  }
  if (guest.optimizer) return guest.optimizer->add_group(group);
  guest.optimizer.emplace(guest.engine, std::vector{group});
}

Optimizer& optimizer_of(Guest& guest) {
  require(guest.optimizer.has_value(), "the job has no optimizer. Add AdamW or SGD first, or use fsdp_update_shards");
  return *guest.optimizer;
}

/// Collective.
float agree_on_limit(Guest& guest, float max_norm, float loss_scale) {
  guest.engine.require_idle("clip or step");
  require_agreement(guest.engine.host(), "the update",
                    fmt::format("max_norm {}, loss_scale {}, {}", max_norm, loss_scale,
                                guest.optimizer ? guest.optimizer->describe() : "no optimizer"));
  require(max_norm >= 0 && loss_scale > 0 && std::isfinite(loss_scale),
          "max_norm and loss_scale are {} and {}. Give 0 for no limit and 1 for no scale, or positive numbers",
          max_norm, loss_scale);
  return max_norm == 0 ? std::numeric_limits<float>::infinity() : max_norm;
}

void read_norm(const Guest& guest, const Tensor& norm, float* to) {
  if (to != nullptr) *to = to_host<float>(guest.device(), norm).front();
}

}  // namespace

fsdp_status fsdp_add_adamw(fsdp_job* job, const int32_t* parameters, int32_t count, double lr, double beta1,
                           double beta2, double epsilon, double weight_decay) {
  const AdamW rule{lr, beta1, beta2, epsilon, weight_decay};
  return call(job, [&](Guest& guest) { add_group(guest, rule, parameters, count); });
}

fsdp_status fsdp_add_sgd(fsdp_job* job, const int32_t* parameters, int32_t count, double lr, double momentum,
                         double weight_decay) {
  return call(job, [&](Guest& guest) { add_group(guest, Sgd{lr, momentum, weight_decay}, parameters, count); });
}

fsdp_status fsdp_set_lr(fsdp_job* job, int32_t group, double lr) {
  return call(job, [&](Guest& guest) {
    require(group >= -1, "the optimizer has no group {}. They count from 0, and -1 stands for all", group);
    group == -1 ? optimizer_of(guest).set_lr(lr) : optimizer_of(guest).set_lr(group, lr);
  });
}

fsdp_status fsdp_step(fsdp_job* job, float max_norm, float loss_scale, float* norm) {
  return call(job, [&](Guest& guest) {
    const Tensor measured =
        optimizer_of(guest).step(agree_on_limit(guest, max_norm, loss_scale), Norm::kTwo, loss_scale);
    guest.started = true;
    read_norm(guest, measured, norm);
  });
}

fsdp_status fsdp_zero_grad(fsdp_job* job) {
  return call(job, [](Guest& guest) { guest.engine.zero_grad(); });
}

fsdp_status fsdp_clip_grad_norm(fsdp_job* job, float max_norm, float loss_scale, float* norm) {
  return call(job, [&](Guest& guest) {
    read_norm(guest, clip_grad_norm(guest.engine, agree_on_limit(guest, max_norm, loss_scale), Norm::kTwo, loss_scale),
              norm);
  });
}

fsdp_status fsdp_update_shards(fsdp_job* job, fsdp_update_function update, void* data) {
  return call(job, [&](Guest& guest) {
    Engine& engine = guest.engine;
    require_pointer(reinterpret_cast<void*>(update), "update");
    require(engine.options().offload.to != Offload::kDisk,
            "shards on disk have no address for your optimizer. Use fsdp_step, or offload to the host");
    engine.require_idle("change parameters");
    engine.complete_gradients();
    const std::vector<uint8_t> used = engine.agree_on_used();
    const auto update_one = [&](ParameterId id) {
      const ParameterShard shard = engine.shard(id);
      if (used[static_cast<size_t>(id)] == 0 || shard.weights.numel() == 0) return;
      const DLTensor weights = to_dlpack(guest.device(), shard.weights, shard.weights.shape());
      const DLTensor gradients = to_dlpack(guest.device(), shard.grads, shard.grads.shape());
      const int32_t result = update(data, static_cast<int32_t>(id), shard.first, &weights, &gradients);
      require(result == 0, "your update of '{}' returned {}", engine.spec(id).name, result);
    };
    try {
      engine.update_shards([&] { std::ranges::for_each(engine.parameters(), update_one); });
    } catch (const std::exception& error) {
      guest.platform.communicator->abort(error.what());  // Some shards are a step behind the others.
      throw;
    }
    engine.set_step(engine.step() + 1);
  });
}
