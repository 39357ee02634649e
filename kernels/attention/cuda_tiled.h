#pragma once

#include "kernels/attention/calls.h"
#include "kernels/cuda/run.h"

namespace fsdp::kernels::cuda {

/// Attention for every shape and dtype, by batched matrix products.
void run_tiled(const Queue& queue, const call::Attention& c);
void run_tiled(const Queue& queue, const call::AttentionBackward& c);

/// Sets `count` numbers on the device to `length`, for the padding mask of fused attention.
void fill_lengths(const Queue& queue, int32_t* lengths, int64_t count, int32_t length);

void preload_attention();

}  // namespace fsdp::kernels::cuda
