#pragma once

#include "kernels/call.h"

namespace fsdp::kernels::call {

/// Row-major: c is m by n, a is m by k (k by m if transposed), b is k by n (n by k if transposed).
struct Matmul {
  static constexpr const char* kName = "matmul";
  double flops() const { return 2 * static_cast<double>(m * n) * static_cast<double>(k); }
  int64_t cpu_workspace(const cpu::Context& context) const;
  int64_t cuda_workspace() const;

  Out c;
  In a, b, bias;
  int64_t m, n, k;
  bool transpose_a, transpose_b;
  In residual;    // Optional.
  Out activated;  // Optional.
  Activation activation;
};

using MatmulCalls = List<Matmul>;

}  // namespace fsdp::kernels::call
