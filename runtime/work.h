#pragma once

#include <cstddef>
#include <cstdint>

namespace fsdp {

/// What a stream spends time on. A moment that has several is counted for the first.
enum class Activity : uint8_t {
  kMatmul,   // Matrix products, attention and convolution.
  kKernels,  // The rest of forward and backward.
  kOptimizer,
  kData,  // Reading and uploading a batch.
  kCommunication,
  kTransfer,  // Between a GPU and its host.
  kDisk,
  kMark,  // Only names a stretch of other work.
};

inline constexpr size_t kActivities = static_cast<size_t>(Activity::kMark);

/// One piece of work, by what decides how long it takes.
struct Work {
  Activity activity = Activity::kMark;
  int64_t bytes = 0;  // That a kernel reads and writes, a rank sends, or a transfer moves.
  double flops = 0;   // Of products.
};

}  // namespace fsdp
