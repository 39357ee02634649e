#pragma once

#include "kernels/call.h"

namespace fsdp::kernels::call {

/// Turns the first 2 * `pairs` elements of each head, and does not touch the others.
struct Rotate {
  static constexpr const char* kName = "rope";

  Out y;  // Never added to.
  In x;
  const float* angles;
  int64_t positions;  // The rows of `angles`. The tokens take them in turn.
  int64_t tokens, heads, head_size, pairs;
  float direction;  // 1, or -1 to turn back.
};

using RopeCalls = List<Rotate>;

}  // namespace fsdp::kernels::call
