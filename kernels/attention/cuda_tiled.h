#pragma once

#include "kernels/attention/calls.h"
#include "kernels/cuda/run.h"

namespace fsdp::kernels::cuda {

/// Attention for every shape and dtype, by batched matrix products.
void run_tiled(const Queue& queue, const call::Attention& c);
void run_tiled(const Queue& queue, const call::AttentionBackward& c);

void preload_tiled_attention();

}  // namespace fsdp::kernels::cuda
