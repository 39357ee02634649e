// A causal depthwise convolution along the tokens, followed by SiLU.
#pragma once

#include "kernels/operation.h"

namespace fsdp::kernels {

/// The last inputs of each row, before and after a call. They are two tensors of [B, taps - 1, C] in x's dtype.
struct Conv1dHistory {
  Tensor before, after;
};

/// x and y are [B, T, C], and the weight is [C, 1, taps] in x's dtype or fp32. Its last tap meets the token itself.
/// `positions` is optional, int32, and has each token's position within its document. What lies before a document
/// counts as zeros. Without positions, a `history` may stand for what lies before each row.
void causal_conv1d(Executor on, const Tensor& y, const Tensor& x, const Tensor& weight, const Tensor& positions = {},
                   const Conv1dHistory& history = {});
/// Leave out the gradients that are not wanted.
void causal_conv1d_backward(Executor on, const Output& dx, const Output& dweight, const Tensor& dy, const Tensor& x,
                            const Tensor& weight, const Tensor& positions = {});

}  // namespace fsdp::kernels
