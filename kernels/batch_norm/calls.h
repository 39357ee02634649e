#pragma once

#include "kernels/call.h"

namespace fsdp::kernels::call {

/// math::store_count writes the last two moments.
struct ChannelMoments {
  static constexpr const char* kName = "channel_moments";
  int64_t cpu_workspace(const cpu::Context& context) const;
  int64_t cuda_workspace() const;

  float* moments;
  In x;
  int64_t rows, channels;
};

struct MergeMoments {
  static constexpr const char* kName = "merge_moments";

  float* statistics;
  Out running_mean, running_variance;  // Both are given, or neither.
  int64_t* batches;                    // Optional.
  const float* moments;
  int64_t ranks, channels;
  float momentum, epsilon;
};

struct FixedStatistics {
  static constexpr const char* kName = "fixed_statistics";

  float* statistics;
  In mean, variance;
  int64_t channels;
  float epsilon;
};

struct BatchNorm {
  static constexpr const char* kName = "batch_norm";

  Out y;
  In x, weight, bias;
  const float* statistics;
  int64_t rows, channels;
};

struct BatchNormSums {
  static constexpr const char* kName = "batch_norm_sums";
  int64_t cpu_workspace(const cpu::Context& context) const;
  int64_t cuda_workspace() const;

  float* sums;
  In dy, x;
  const float* statistics;
  int64_t rows, channels;
};

/// With n the normalised x and w a row's weight in the statistics:
///   dx = (dy - w * sums[0] - n * w * sums[1]) * weight * inverse deviation
struct BatchNormBackward {
  static constexpr const char* kName = "batch_norm_backward";

  Out dx;
  In dy, x, weight;
  const float* statistics;
  const float* sums;  // If null, so is x, and the terms with w are left out.
  int64_t rows, channels;
};

using BatchNormCalls = List<ChannelMoments, MergeMoments, FixedStatistics, BatchNorm, BatchNormSums, BatchNormBackward>;

}  // namespace fsdp::kernels::call
