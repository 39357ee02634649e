#pragma once

#include "kernels/operation.h"

namespace fsdp::kernels {

/// `statistics` is fp32, [rows, 2], and gets each row's mean and inverse deviation.
void layer_norm(Executor on, const Tensor& y, const Tensor& statistics, const Tensor& x, const Tensor& weight,
                const Tensor& bias, float epsilon);
/// Leave out the gradients that are not wanted.
void layer_norm_backward(Executor on, const Output& dx, const Output& dweight, const Output& dbias, const Tensor& dy,
                         const Tensor& x, const Tensor& statistics, const Tensor& weight);

}  // namespace fsdp::kernels
