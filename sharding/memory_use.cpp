#include "sharding/memory_use.h"

#include "sharding/offloader.h"

namespace fsdp {

MemoryUse memory_use_of(const Engine& engine) {
  const Device& device = engine.backend().device();
  const auto held = [&](Use use) { return device.pool(use).stats().reserved_bytes; };
  MemoryUse use{.device = {.parameters = held(Use::kParameters),
                           .gradients = held(Use::kGradients),
                           .optimizer = held(Use::kOptimizer),
                           .gathered = held(Use::kGathered) + held(Use::kReduce),
                           .activations = held(Use::kActivations),
                           .workspaces = held(Use::kWorkspace) + held(Use::kStaging)}};

  const Offloader& offloader = engine.offloader();
  (engine.options().offload.to == Offload::kDisk ? use.disk : use.host) =
      MemoryUse::Place{.parameters = offloader.offloaded_bytes(Use::kParameters),
                       .gradients = offloader.offloaded_bytes(Use::kGradients),
                       .optimizer = offloader.offloaded_bytes(Use::kOptimizer)};
  const int64_t passing = held(Use::kOffloaded) + held(Use::kTransfer) - use.host.total();
  (device.space() == Space::kHost ? use.device : use.host).workspaces += passing;
  return use;
}

}  // namespace fsdp
