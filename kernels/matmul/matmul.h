#pragma once

#include "kernels/operation.h"

namespace fsdp::kernels {

/// The tensors here are optional, and make up an epilogue, which a GPU computes before c leaves its registers. With any
/// of them, c must be overwritten and have the dtype of a and b.
struct MatmulOptions {
  bool transpose_a = false;
  bool transpose_b = false;
  Tensor bias;       // It is added to each row of c.
  Tensor residual;   // It is added to c, and lies elsewhere.
  Tensor activated;  // It gets the activation of c.
  Activation activation = Activation::kGeluTanh;
};
void matmul(Executor on, const Output& c, const Tensor& a, const Tensor& b, const MatmulOptions& options = {});

struct Transposed {
  bool a = false;
  bool b = false;
};
/// Multiplies the matrices in the last two dimensions pair by pair. The dimensions before those are the same in all.
void batched_matmul(Executor on, const Output& c, const Tensor& a, const Tensor& b, Transposed transposed = {});

}  // namespace fsdp::kernels
