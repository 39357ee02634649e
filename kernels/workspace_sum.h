#pragma once

#include <initializer_list>

#include "runtime/arithmetic.h"
#include "runtime/pool.h"

namespace fsdp::kernels {

/// What blocks of these sizes take from a pool together.
inline int64_t in_blocks(std::initializer_list<int64_t> sizes) {
  int64_t total = 0;
  for (const int64_t bytes : sizes) total += round_up(bytes, Pool::kAlignment);
  return total;
}

}  // namespace fsdp::kernels
