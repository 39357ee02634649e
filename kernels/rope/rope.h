#pragma once

#include "kernels/operation.h"

namespace fsdp::kernels {

/// Packs q, [B, T, H * D], and k and v, [B, T, G * D], for attention. On the way, elements i and i + D / 2 of each
/// query and key turn by their position's angle i. `angles` is fp32, [T, D]: a position's cosines, and then its sines.
void rope(Executor on, const Tensor& qkv, const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& angles);
void rope_backward(Executor on, const Tensor& dq, const Tensor& dk, const Tensor& dv, const Tensor& dqkv,
                   const Tensor& angles);

}  // namespace fsdp::kernels
