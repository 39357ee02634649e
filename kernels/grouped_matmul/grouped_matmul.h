// A linear layer whose rows are sorted into groups, each with a weight of its own, as a mixture of experts has them.
//
// `weights` is [groups, outputs, inputs]. `offsets` is int32, and has each group's first row and then the number of
// rows. It is not checked, since the host never reads it: it must rise from 0, as sort_choices makes it. A group may
// have no rows, and its weight is then not read. Results have the operands' dtype or fp32.
#pragma once

#include "kernels/operation.h"

namespace fsdp::kernels {

void grouped_matmul(Executor on, const Output& y, const Tensor& x, const Tensor& weights, const Tensor& offsets);
void grouped_matmul_backward_input(Executor on, const Output& dx, const Tensor& dy, const Tensor& weights,
                                   const Tensor& offsets);
/// The gradient of a group without rows is zero.
void grouped_matmul_backward_weights(Executor on, const Output& dweights, const Tensor& dy, const Tensor& x,
                                     const Tensor& offsets);

}  // namespace fsdp::kernels
