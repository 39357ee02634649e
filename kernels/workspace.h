// A kernel's scratch memory is known before it runs: its call says how much it takes on each device. A back end sets
// that much aside for each call, and so does a dry run. Every test of a kernel checks that it takes no more.
#pragma once

#include <initializer_list>

#include "runtime/arithmetic.h"
#include "runtime/pool.h"

namespace fsdp::kernels {

inline constexpr int64_t kFloatBytes = sizeof(float);

/// Returns the bytes that blocks of these sizes take from a pool together.
inline int64_t in_blocks(std::initializer_list<int64_t> sizes) {
  int64_t total = 0;
  for (const int64_t bytes : sizes) total += round_up(bytes, Pool::kAlignment);
  return total;
}

}  // namespace fsdp::kernels
