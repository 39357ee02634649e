// The part of calls.h for vision.h, batch_norm.h and distributions.h.
#pragma once

#include <compare>

#include "kernels/call_operands.h"
#include "runtime/arithmetic.h"

namespace fsdp::kernels::call {

/// How a window slides along one direction of an image.
struct Axis {
  auto operator<=>(const Axis&) const = default;  // NOLINT(modernize-use-nullptr): a false alarm.

  /// The input that a window's tap falls on. It may be padding.
  FSDP_HOST_DEVICE int64_t input_of(int64_t output, int64_t tap) const {
    return output * stride - padding + tap * dilation;
  }

  // The next four are for a dilation of 1.

  /// The taps of an output's window that fall inside the image.
  FSDP_HOST_DEVICE int64_t first_tap(int64_t output) const {
    return input_of(output, 0) < 0 ? -input_of(output, 0) : 0;
  }
  FSDP_HOST_DEVICE int64_t end_tap(int64_t output) const {
    return input_of(output, taps) > inputs ? inputs - input_of(output, 0) : taps;
  }
  /// The outputs whose windows cover an input.
  FSDP_HOST_DEVICE int64_t first_output(int64_t input) const {
    return input + padding < taps ? 0 : (input + padding - taps) / stride + 1;
  }
  FSDP_HOST_DEVICE int64_t end_output(int64_t input) const {
    const int64_t end = (input + padding) / stride + 1;
    return end < outputs ? end : outputs;
  }

  int64_t inputs, outputs, taps, stride, padding, dilation;
};

struct ConvolutionShape {
  auto operator<=>(const ConvolutionShape&) const = default;  // NOLINT(modernize-use-nullptr): a false alarm.

  int64_t x_numel() const { return batch * down.inputs * across.inputs * in_channels; }
  int64_t y_numel() const { return batch * down.outputs * across.outputs * out_channels; }
  int64_t weight_numel() const { return out_channels * (in_channels / groups) * down.taps * across.taps; }

  int64_t batch, in_channels, out_channels, groups;
  Axis down, across;
};

/// One pass of a convolution. Of x, the weight and y, it reads two, and writes the third or its gradient.
struct Convolution {
  enum class Pass : uint8_t { kForward, kBackwardInput, kBackwardWeight };

  Out result;
  In x, weight, y;  // The one that `result` stands for is null, and in backward y is its gradient.
  ConvolutionShape shape;
  Pass pass;
};

struct PoolShape {
  int64_t batch, channels;
  Axis down, across;

  /// Of each input in an average.
  FSDP_HOST_DEVICE float place_weight() const { return 1 / static_cast<float>(down.taps * across.taps); }
};

struct Pixel {
  int64_t image, row, column;
};

struct Pool {
  Out y;
  Out winners;  // Null for an average.
  In x;
  PoolShape shape;
};

struct PoolBackward {
  Out dx;
  In dy;
  In winners;  // Null for an average.
  PoolShape shape;
};

struct GateChannels {
  Out y;
  In x, gate;
  int64_t batch, pixels, channels;
};

struct GateChannelsBackward {
  Out dx, dgate;  // Never added to.
  In dy, x, gate;
  int64_t batch, pixels, channels;
};

/// math::store_count writes the last two moments.
struct ChannelMoments {
  float* moments;
  In x;
  int64_t rows, channels;
};

struct MergeMoments {
  float* statistics;
  Out running_mean, running_variance;  // Both or neither.
  int64_t* batches;                    // Optional.
  const float* moments;
  int64_t ranks, channels;
  float momentum, epsilon;
};

struct FixedStatistics {
  float* statistics;
  In mean, variance;
  int64_t channels;
  float epsilon;
};

struct BatchNorm {
  Out y;
  In x, weight, bias;
  const float* statistics;
  int64_t rows, channels;
};

struct BatchNormSums {
  float* sums;
  In dy, x;
  const float* statistics;
  int64_t rows, channels;
};

/// With n the normalised x and w a row's weight in the statistics:
///   dx = (dy - w * sums[0] - n * w * sums[1]) * weight * inverse deviation
struct BatchNormBackward {
  Out dx;
  In dy, x, weight;
  const float* statistics;
  const float* sums;  // If null, so is x, and the terms with w are left out.
  int64_t rows, channels;
};

struct LogSoftmax {
  float* y;
  const float* x;
  const float* shift;  // Optional.
  int64_t rows, columns;
  float factor;
};

struct LogSumExpColumns {
  float* y;
  const float* x;
  int64_t rows, columns;
  float factor;
};

struct SoftCrossEntropy {
  float* losses;
  const float* log_p;
  const float* log_q;
  int64_t rows, columns;
};

struct SoftCrossEntropyBackward {
  Out dx;
  const float* log_p;
  const float* log_q;
  const float* dloss;
  int64_t numel;
  float factor;
};

}  // namespace fsdp::kernels::call
