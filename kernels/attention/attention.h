#pragma once

#include "kernels/operation.h"

namespace fsdp::kernels {

/// Causal self-attention with scale 1 / sqrt(D), in memory linear in T. qkv is [B, T, (H + 2 * G) * D], packed as H
/// queries, G keys, G values, where each of G groups of consecutive queries shares a key and a value. y is
/// [B, T, H * D]; log_sum_exp is fp32, [B, H, T], in natural logarithms. The mask applies to the probabilities, seen as
/// a matrix of B * H * T rows and T columns.
void attention(Executor on, const Tensor& y, const Tensor& log_sum_exp, const Tensor& qkv, const DropoutMask& mask);
void attention_backward(Executor on, const Tensor& dqkv, const Tensor& dy, const Tensor& y, const Tensor& log_sum_exp,
                        const Tensor& qkv, const DropoutMask& mask);

}  // namespace fsdp::kernels
