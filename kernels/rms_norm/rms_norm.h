#pragma once

#include "kernels/operation.h"

namespace fsdp::kernels {

/// `inverse_rms` is fp32, and gets 1 / sqrt(mean(x^2) + epsilon) for each row. The scale is `offset` + weight.
void rms_norm(Executor on, const Tensor& y, const Tensor& inverse_rms, const Tensor& x, const Tensor& weight,
              float epsilon, float offset = 0);
/// Leave out the gradients that are not wanted.
void rms_norm_backward(Executor on, const Output& dx, const Output& dweight, const Tensor& dy, const Tensor& x,
                       const Tensor& inverse_rms, const Tensor& weight, float offset = 0);

}  // namespace fsdp::kernels
