// Merging means and variances without cancellation, for one thread. batch_norm.h has the layouts.
#pragma once

#include <cmath>

#include "kernels/batch_norm/calls.h"
#include "runtime/arithmetic.h"

namespace fsdp::kernels::math {

struct Moments {
  /// Merges by the formula of Chan, Golub and LeVeque.
  FSDP_HOST_DEVICE void merge(const Moments& other) {
    if (other.count == 0) return;
    const double share = other.count / (count + other.count);
    const double gap = other.mean - mean;
    squares += other.squares + gap * gap * count * share;
    mean += gap * share;
    count += other.count;
  }

  double count = 0;
  double mean = 0;
  double squares = 0;  // The sum of the squared deviations from the mean.
};

inline constexpr int64_t kCountBase = int64_t{1} << 24;  // Below it, fp32 has every integer.

FSDP_HOST_DEVICE inline void store_count(float* moments, int64_t channels, int64_t count) {
  const int64_t high = count / kCountBase;
  moments[2 * channels] = static_cast<float>(high);
  moments[2 * channels + 1] = static_cast<float>(count % kCountBase);
}

/// Writes one channel's statistics, and returns its moments over all ranks. Channel 0 also writes what they share.
FSDP_HOST_DEVICE inline Moments merge_channel(const call::MergeMoments& c, int64_t channel) {
  Moments all;
  for (int64_t rank = 0; rank < c.ranks; ++rank) {
    const float* own = c.moments + rank * (2 * c.channels + 2);
    const double count = double{own[2 * c.channels]} * kCountBase + own[2 * c.channels + 1];
    all.merge({count, own[channel], own[c.channels + channel]});
  }
  const double row_weight = all.count > 0 ? 1 / all.count : 0;
  c.statistics[channel] = static_cast<float>(all.mean);
  c.statistics[c.channels + channel] = static_cast<float>(1 / ::sqrt(all.squares * row_weight + c.epsilon));
  if (channel == 0) {
    c.statistics[2 * c.channels] = static_cast<float>(row_weight);
    if (c.batches != nullptr) ++*c.batches;
  }
  return all;
}

/// Returns a running statistic's next value.
FSDP_HOST_DEVICE inline float move_towards(float running, double target, float momentum) {
  return static_cast<float>(running + (target - running) * momentum);
}

}  // namespace fsdp::kernels::math
