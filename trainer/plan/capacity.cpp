#include "trainer/plan/capacity.h"

#include <algorithm>

namespace fsdp::trainer {
namespace {

/// The reserves are sized for servers. A small memory keeps three quarters of itself for the pools.
int64_t less_reserve(int64_t total_bytes, int64_t reserve_bytes) {
  return total_bytes - std::min(reserve_bytes, total_bytes / 4);
}

}  // namespace

int64_t Capacity::usable_gpu_bytes(int ranks) const {
  constexpr int64_t kContextBytes = int64_t{1} << 30;  // With the kernels and handles of cuBLASLt and cuDNN.
  constexpr int64_t kNcclBytes = int64_t{3} << 30;     // For the buffers of a job's communicators.
  constexpr int64_t kRoundingShare = 50;               // The driver rounds each allocation up to whole pages.
  return less_reserve(gpu_bytes, kContextBytes + (ranks > 1 ? kNcclBytes : 0) + gpu_bytes / kRoundingShare);
}

int64_t Capacity::usable_host_bytes() const {
  constexpr int64_t kProcessBytes = int64_t{128} << 20;
  constexpr int64_t kSystemShare = 20;
  return less_reserve(host_bytes, kProcessBytes + host_bytes / kSystemShare);
}

}  // namespace fsdp::trainer
