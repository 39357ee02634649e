#pragma once

#include "kernels/attention/calls.h"
#include "kernels/cuda/run.h"

namespace fsdp::kernels::cuda {

/// Attention for a call that decodes(), in two kernels that copy no key and no value.
void run_decode(const Queue& queue, const call::Attention& c);

void preload_decode_attention();

}  // namespace fsdp::kernels::cuda
