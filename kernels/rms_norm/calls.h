#pragma once

#include "kernels/call.h"

namespace fsdp::kernels::call {

struct RmsNorm {
  static constexpr const char* kName = "rms_norm";

  Out y;
  float* inverse_rms;
  In x, weight;
  int64_t rows, columns;
  float epsilon, offset;
};

struct RmsNormBackward {
  static constexpr const char* kName = "rms_norm_backward";
  int64_t cpu_workspace(const cpu::Context& context) const;
  int64_t cuda_workspace() const;

  Out dx, dweight;  // Each optional.
  In dy, x, weight;
  const float* inverse_rms;
  int64_t rows, columns;
  float offset;
};

using RmsNormCalls = List<RmsNorm, RmsNormBackward>;

}  // namespace fsdp::kernels::call
