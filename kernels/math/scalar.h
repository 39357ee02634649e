// The arithmetic of kernels/math on one lane, for a GPU thread or plain host code.
//
// The -inl.h files here, and an operation's math-inl.h, are written once, over a lane type, and have no include guard:
// each back end includes them inside a namespace of its own, after the vocabulary below. kernels/cpu/lanes-inl.h
// defines the same vocabulary for Highway's vectors.
//
//   FSDP_LANE_FUNCTION   the qualifiers of a function
//   Floats               fp32 lanes: made from a float; + - * /, negation, < and <=
//   Words                as many uint32 lanes: made from a uint32_t; + and ^
//   select(c, a, b)      a where the comparison c holds, else b
//   fma, abs, sqrt       as in <cmath>
//   exp                  for arguments up to 88. It may give 0 below -60
//   log, cos             for normal positive numbers, and for [-pi, pi]
//   shift_right<N>, rotate_left<N>
//   to_floats(words)     their values, which are below 2^31
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/types.h"
#include "runtime/arithmetic.h"

namespace fsdp::kernels::math {

#define FSDP_LANE_FUNCTION FSDP_HOST_DEVICE inline

using Floats = float;
using Words = uint32_t;

FSDP_LANE_FUNCTION Floats select(bool condition, Floats a, Floats b) { return condition ? a : b; }
FSDP_LANE_FUNCTION Floats fma(Floats a, Floats b, Floats c) { return fmaf(a, b, c); }
FSDP_LANE_FUNCTION Floats abs(Floats x) { return fabsf(x); }
FSDP_LANE_FUNCTION Floats sqrt(Floats x) { return sqrtf(x); }
FSDP_LANE_FUNCTION Floats exp(Floats x) { return expf(x); }
FSDP_LANE_FUNCTION Floats log(Floats x) { return logf(x); }
FSDP_LANE_FUNCTION Floats cos(Floats x) {
#ifdef __CUDA_ARCH__
  return cospif(x * 0.318309886f);  // cosf keeps a table in local memory, for arguments far larger than these.
#else
  return cosf(x);
#endif
}
FSDP_LANE_FUNCTION Floats to_floats(Words x) { return static_cast<float>(x); }

template <int kBits>
FSDP_LANE_FUNCTION Words shift_right(Words x) {
  return x >> kBits;
}

template <int kBits>
FSDP_LANE_FUNCTION Words rotate_left(Words x) {
  return x << kBits | x >> (32 - kBits);
}

#include "kernels/math/activation-inl.h"
#include "kernels/math/random-inl.h"

}  // namespace fsdp::kernels::math
