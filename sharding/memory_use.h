#pragma once

#include "sharding/engine.h"

namespace fsdp {

/// The most that a rank has held so far, in bytes, by where it lies and what it is for.
struct MemoryUse {
  struct Place {
    int64_t total() const { return parameters + gradients + optimizer + gathered + activations + workspaces; }

    int64_t parameters = 0, gradients = 0, optimizer = 0;
    int64_t gathered = 0;  // Whole units, and their whole gradients.
    int64_t activations = 0;
    int64_t workspaces = 0;  // The scratch space of kernels, collectives and transfers.
  };

  /// Reads the engine's pools. A dry run has the same pools, and so gives the same numbers.
  static MemoryUse of(const Engine& engine);

  Place device;  // Where the rank computes. On the CPU that is all of its memory, and `host` is empty.
  Place host, disk;
};

}  // namespace fsdp
