// Convolution, as PyTorch means it. An image tensor is [batch, height, width, channels], and a weight keeps PyTorch's
// layout, [outputs, inputs / groups, height, width].
#pragma once

#include "kernels/operation.h"

namespace fsdp::kernels {

/// Returns the shape of the result. Throws if the operands do not fit each other.
Shape convolved_shape(const Shape& x, const Shape& weight, const ConvolutionOptions& options);
void convolution(Executor on, const Tensor& y, const Tensor& x, const Tensor& weight,
                 const ConvolutionOptions& options);
void convolution_backward_input(Executor on, const Output& dx, const Tensor& dy, const Tensor& weight,
                                const ConvolutionOptions& options);
void convolution_backward_weight(Executor on, const Output& dweight, const Tensor& dy, const Tensor& x,
                                 const ConvolutionOptions& options);

}  // namespace fsdp::kernels
