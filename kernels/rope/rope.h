// Rotary position embeddings (RoPE).
#pragma once

#include "kernels/operation.h"

namespace fsdp::kernels {

/// x and y are [B, T, H * head_size]. `angles` is fp32, [T, 2 * P] or [B, T, 2 * P]: a position's P cosines, and then
/// its P sines. Elements i and i + P of each head turn by angle i, and the elements from 2 * P on are copied.
void rope(Executor on, const Tensor& y, const Tensor& x, const Tensor& angles, int64_t head_size);
void rope_backward(Executor on, const Tensor& dx, const Tensor& dy, const Tensor& angles, int64_t head_size);

}  // namespace fsdp::kernels
