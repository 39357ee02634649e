// The memory that the planner may count on.
#pragma once

#include "runtime/pool.h"

namespace fsdp::trainer {

/// The memory that each rank has to itself. These are totals: what is free at the moment never changes a plan, so the
/// same command on the same machines always makes the same choice.
struct Capacity {
  /// What the pools may take of the GPU's memory, beside CUDA's context, the libraries and, among several ranks, NCCL.
  int64_t usable_gpu_bytes(int ranks) const;
  /// What the pools may take of the host's memory, beside the process itself and the system.
  int64_t usable_host_bytes() const;

  int64_t gpu_bytes = Budget::kUnlimited;
  int64_t host_bytes = Budget::kUnlimited;
};

}  // namespace fsdp::trainer
