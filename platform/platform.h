// Chooses the device that a rank computes on, and connects the ranks on it.
#pragma once

#include <memory>
#include <optional>

#include "collectives/communicator.h"
#include "collectives/options.h"
#include "fsdp/core/placement.h"
#include "kernels/backend.h"

namespace fsdp {

struct PlatformOptions {
  DeviceChoice device = DeviceChoice::kAuto;
  int threads = 1;             // The CPU's kernels use this many threads.
  int local_rank = 0;          // The rank's index on its host, which selects a GPU.
  bool deterministic = false;  // Sum in rank order on GPUs too, as the CPU always does.
  CommunicatorOptions communication;
  /// The caller's cudaStream_t to compute on, where null is CUDA's default stream. Without it, the device has its own.
  std::optional<void*> stream;
};

/// What the engine runs on.
struct Platform {
  std::unique_ptr<Backend> backend;
  std::unique_ptr<Communicator> communicator;  // It moves tensors on the back end's device.
};

/// Collectives get threads of their own if there is a network to hide, or if every rank has a core to spare, as it has
/// beside a GPU.
inline bool runs_in_background(int ranks, bool one_host, bool spare_cores) {
  return ranks > 1 && (!one_host || spare_cores);
}

/// Settles kAuto alike on all ranks: it is the CPU, with the reason logged, only if some rank has no GPU. Throws if a
/// rank has a GPU that it cannot use, or if kCuda cannot be had. Collective.
DeviceChoice choose_device(Communicator& host, const PlatformOptions& options);

/// Chooses the device as choose_device does, and opens it. Collective over `host`, which must outlive the result.
Platform open_platform(Communicator& host, const PlatformOptions& options);

}  // namespace fsdp
