#pragma once

#include <cfloat>
#include <cmath>

#include "kernels/sums/calls.h"
#include "runtime/arithmetic.h"

namespace fsdp::kernels::math {

/// Magnitudes order as these do, and a NaN comes after them all.
FSDP_HOST_DEVICE inline uint32_t magnitude_bits(float x) {
  uint32_t bits = 0;
  memcpy(&bits, &x, sizeof bits);
  return bits & 0x7fffffff;
}

FSDP_HOST_DEVICE inline double norm_of(const ExactSum& total, Norm kind) {
  if (kind != Norm::kMax) return kind == Norm::kTwo ? ::sqrt(total.value()) : total.value();
  const auto bits = static_cast<uint32_t>(total.words[0]);
  float largest = 0;
  memcpy(&largest, &bits, sizeof largest);
  return largest;
}

/// The whole of the kernel clip_factor, for one thread.
FSDP_HOST_DEVICE inline void clip_factor(const call::ClipFactor& arguments) {
  const auto norm = static_cast<float>(norm_of(*arguments.total, arguments.kind) / arguments.loss_scale);
  *arguments.norm = norm;
  *arguments.factor = norm <= FLT_MAX ? fminf(1, arguments.max_norm / (norm + 1e-6f)) / arguments.loss_scale : NAN;
}

}  // namespace fsdp::kernels::math
