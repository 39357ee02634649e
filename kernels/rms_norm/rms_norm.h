#pragma once

#include "kernels/operation.h"

namespace fsdp::kernels {

/// `inverse_rms` is fp32, and gets 1 / sqrt(mean(x^2) + epsilon) for each row.
void rms_norm(Executor on, const Tensor& y, const Tensor& inverse_rms, const Tensor& x, const Tensor& weight,
              float epsilon);
/// Leave out the gradients that are not wanted.
void rms_norm_backward(Executor on, const Output& dx, const Output& dweight, const Tensor& dy, const Tensor& x,
                       const Tensor& inverse_rms, const Tensor& weight);

}  // namespace fsdp::kernels
