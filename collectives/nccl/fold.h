#pragma once

#include "collectives/collective.h"
#include "runtime/cuda/cuda_device.h"

namespace fsdp {

/// One part from each rank, all of the same size, side by side in device memory.
struct RankParts {
  static RankParts single(const Elements& part) { return {nullptr, 0, part.dtype, 1, 0, part.data}; }

  const std::byte* first;
  int64_t stride_bytes;
  DType dtype;
  int count;
  int own_rank;
  const std::byte* own;  // This rank's part is read from here, which saves copying it among the others.
};

/// Combines the parts in rank order and in one pass, with the arithmetic of the host's communicators. `result` has the
/// parts' dtype, or is fp32 where they are bf16 or fp16. It may be the own part.
void fold(CudaDevice& device, Stream& stream, const Elements& result, const RankParts& parts, Reduction reduction,
          const ReduceScatterOptions& options = {});

/// Loads the kernels now: CUDA would at their first launch, and may then wait for a running collective. Throws if they
/// were not built for the current GPU.
void preload_fold();

}  // namespace fsdp
