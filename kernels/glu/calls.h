#pragma once

#include "kernels/call.h"

namespace fsdp::kernels::call {

/// What forward and backward share.
struct GluInputs {
  In gate, up;
  int64_t rows, columns;
  int64_t stride;  // It counts the elements from one row to the next, in gate, up and their gradients.
  Gate function;
};

struct Glu {
  static constexpr const char* kName = "glu";

  Out y;  // Never added to.
  GluInputs in;
};

struct GluBackward {
  static constexpr const char* kName = "glu_backward";

  Out dgate, dup;  // Never added to.
  In dy;
  GluInputs in;
};

using GluCalls = List<Glu, GluBackward>;

}  // namespace fsdp::kernels::call
