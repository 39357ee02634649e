#pragma once

#include "kernels/call.h"

namespace fsdp::kernels::call {

/// One part of rope or rope_backward: for each token, `heads` heads of 2 * `pairs` elements.
struct Rotate {
  static constexpr const char* kName = "rope";

  Out y;  // Never added to.
  In x;
  const float* angles;         // Null for a plain copy.
  int64_t y_stride, x_stride;  // From one token to the next.
  int64_t tokens, length, heads, pairs;
  float direction;  // 1, or -1 to turn back.
};

using RopeCalls = List<Rotate>;

}  // namespace fsdp::kernels::call
