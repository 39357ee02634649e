// Pooling, and gates on an image's channels. An image tensor is [batch, height, width, channels]. Padding never wins a
// maximum, and counts as zeros in an average.
#pragma once

#include "kernels/operation.h"

namespace fsdp::kernels {

Shape pooled_shape(const Shape& x, const PoolWindow& window);
/// `winners` is bf16, shaped like y, and gets the place in its window, row by row, of each first maximum or last NaN.
/// So a window has at most 256 places.
void max_pool(Executor on, const Tensor& y, const Tensor& winners, const Tensor& x, const PoolWindow& window);
void max_pool_backward(Executor on, const Output& dx, const Tensor& dy, const Tensor& winners,
                       const PoolWindow& window);
void average_pool(Executor on, const Tensor& y, const Tensor& x, const PoolWindow& window);
void average_pool_backward(Executor on, const Output& dx, const Tensor& dy, const PoolWindow& window);

/// y = x * sigmoid(gate), where gate is [batch, channels]: the excitation of squeeze-and-excitation.
void gate_channels(Executor on, const Tensor& y, const Tensor& x, const Tensor& gate);
void gate_channels_backward(Executor on, const Tensor& dx, const Tensor& dgate, const Tensor& dy, const Tensor& x,
                            const Tensor& gate);

}  // namespace fsdp::kernels
