#pragma once

#include "kernels/call.h"
#include "kernels/sequences.h"

namespace fsdp::kernels::call {

/// A thread of a GPU keeps this many of a channel's inputs in registers.
inline constexpr int kMostConv1dTaps = 8;

/// What forward and backward share. A tap's lag is how many tokens back it looks, so the last weight has lag 0.
struct CausalConv1dInputs {
  In x, weight;
  Sequences sequences;
  int64_t channels, taps;
};

struct CausalConv1d {
  static constexpr const char* kName = "causal_conv1d";

  Out y;             // Never added to.
  Out next_history;  // Optional, together with `history`.
  In history;
  CausalConv1dInputs in;
};

struct CausalConv1dBackward {
  static constexpr const char* kName = "causal_conv1d_backward";
  int64_t cuda_workspace() const;

  Out dx, dweight;  // Each optional.
  In dy;
  CausalConv1dInputs in;
};

using CausalConv1dCalls = List<CausalConv1d, CausalConv1dBackward>;

}  // namespace fsdp::kernels::call
