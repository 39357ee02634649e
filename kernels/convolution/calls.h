#pragma once

#include "kernels/call.h"
#include "kernels/convolution/axis.h"

namespace fsdp::kernels::call {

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
  static constexpr const char* kName = "convolution";
  double flops() const {
    const int64_t pixels = shape.y_numel() / shape.out_channels;
    return 2 * static_cast<double>(pixels) * static_cast<double>(shape.weight_numel());
  }
  int64_t cpu_workspace(const cpu::Context& context) const;
  int64_t cuda_workspace() const;

  enum class Pass : uint8_t { kForward, kBackwardInput, kBackwardWeight };

  Out result;
  In x, weight, y;  // The one that `result` stands for is null, and in backward y is its gradient.
  ConvolutionShape shape;
  Pass pass;
};

using ConvolutionCalls = List<Convolution>;

}  // namespace fsdp::kernels::call
