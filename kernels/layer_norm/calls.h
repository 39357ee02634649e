#pragma once

#include "kernels/call.h"

namespace fsdp::kernels::call {

struct LayerNorm {
  static constexpr const char* kName = "layer_norm";

  Out y;
  float* statistics;
  In x, weight, bias;
  int64_t rows, columns;
  float epsilon;
};

struct LayerNormBackward {
  static constexpr const char* kName = "layer_norm_backward";
  int64_t cpu_workspace(const cpu::Context& context) const;
  int64_t cuda_workspace() const;

  Out dx, dweight, dbias;  // Each optional.
  In dy, x, weight;
  const float* statistics;
  int64_t rows, columns;
};

using LayerNormCalls = List<LayerNorm, LayerNormBackward>;

}  // namespace fsdp::kernels::call
