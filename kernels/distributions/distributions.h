// Probabilities as their logarithms, which neither overflow nor vanish. All tensors are fp32.
#pragma once

#include "kernels/operation.h"

namespace fsdp::kernels {

/// Each row of y is log softmax(x * factor - shift), where `shift` is an optional row. y may be x.
void log_softmax(Executor on, const Tensor& y, const Tensor& x, float factor, const Tensor& shift = {});
/// The row y gets the logarithm of the sum of exp(x * factor) down each column. Over no rows, or rows of minus
/// infinity, that is minus infinity. The factor is positive.
void log_sum_exp_columns(Executor on, const Tensor& y, const Tensor& x, float factor = 1);

/// `losses` gets each row's sum of -q * log p.
void soft_cross_entropy(Executor on, const Tensor& losses, const Tensor& log_p, const Tensor& log_q);
/// dx = (p - q) * factor * dloss: the gradient of the losses' sum, where log_p is log_softmax(x, factor).
void soft_cross_entropy_backward(Executor on, const Output& dx, const Tensor& dloss, const Tensor& log_p,
                                 const Tensor& log_q, float factor);

}  // namespace fsdp::kernels
