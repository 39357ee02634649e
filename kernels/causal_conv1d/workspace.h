// The sizes that the GPU's kernels of causal_conv1d share with the declaration of their workspace.
#pragma once

#include "kernels/causal_conv1d/calls.h"

namespace fsdp::kernels::cuda {

/// A thread takes a run of this many tokens of one channel.
inline constexpr int64_t kConv1dRun = 64;

inline int64_t conv1d_runs(const call::Sequences& sequences) {
  return sequences.batch * ceil_div(sequences.length, kConv1dRun);
}

}  // namespace fsdp::kernels::cuda
