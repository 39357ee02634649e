// Weights in NF4. A tensor of blocks is uint8, and has the bytes of an Nf4Block for every 64 weights.
#pragma once

#include <span>

#include "kernels/nf4/block.h"
#include "kernels/operation.h"

namespace fsdp::kernels {

/// y gets the weights of all the blocks.
void decode_nf4(Executor on, const Tensor& y, const Tensor& blocks);

// These two run at once on the calling thread, since weights are quantised on their way from a file. The last block may
// be only partly used.

/// Gives each weight the nearest code. The weights must be finite.
void encode_nf4_now(std::span<Nf4Block> blocks, std::span<const float> weights);
void decode_nf4_now(std::span<float> weights, std::span<const Nf4Block> blocks);

}  // namespace fsdp::kernels
