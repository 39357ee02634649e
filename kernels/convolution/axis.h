#pragma once

#include <compare>
#include <cstdint>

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

}  // namespace fsdp::kernels::call
