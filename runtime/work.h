#pragma once

#include <cstddef>
#include <cstdint>

namespace fsdp {

/// What a stream spends time on. An instant with several activities counts for the first one listed here.
enum class Activity : uint8_t {
  kMatmul,   // Matmuls, attention and convolution.
  kKernels,  // The rest of forward and backward.
  kOptimizer,
  kData,  // Reading and uploading a batch.
  kCommunication,
  kTransfer,  // Copies between a GPU and its host.
  kDisk,
  kMark,  // A mark only names a range of other work.
};

inline constexpr size_t kActivities = static_cast<size_t>(Activity::kMark);

/// One piece of work, by what decides how long it takes.
struct Work {
  Activity activity = Activity::kMark;
  int64_t bytes = 0;  // What a kernel reads and writes, a rank sends, or a transfer moves.
  double flops = 0;   // Only the FLOPs of matmuls count.
};

}  // namespace fsdp
