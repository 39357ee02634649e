// Operations and layers for images, which are [batch, height, width, channels]. Weights keep PyTorch's layout.
#pragma once

#include "fsdp/core/operations.h"
#include "fsdp/nn/module.h"

namespace fsdp::nn {

/// The weight is [outputs, inputs / groups, height, width].
Variable conv2d(const Variable& x, const Variable& weight, const Variable& bias = {},
                const ConvolutionOptions& options = {});
Variable max_pool2d(const Variable& x, const PoolWindow& window);
/// Padding counts as zeros.
Variable avg_pool2d(const Variable& x, const PoolWindow& window);
/// The result is [batch, channels].
Variable global_avg_pool(const Variable& x);
/// x * sigmoid(gate), where gate is [batch, channels].
Variable gate_channels(const Variable& x, const Variable& gate);

struct Conv2dOptions {
  Extent stride = 1;
  Extent padding = 0;
  Extent dilation = 1;
  int64_t groups = 1;
  bool bias = true;
  /// If given, biases start at zero. Otherwise both are uniform within 1 / sqrt(inputs to one output), as in PyTorch.
  std::optional<Init> init{};
};

class Conv2d : public Module {
 public:
  Conv2d(int64_t inputs, int64_t outputs, Extent size, const Conv2dOptions& options = {});

  Variable forward(const Variable& x) const { return conv2d(x, weight, bias, options_); }

  Parameter weight;
  Parameter bias;

 private:
  ConvolutionOptions options_;
};

class MaxPool2d : public Module {
 public:
  explicit MaxPool2d(const PoolWindow& window) : window_(window) {}

  Variable forward(const Variable& x) const { return max_pool2d(x, window_); }

 private:
  PoolWindow window_;
};

class GlobalAvgPool : public Module {
 public:
  Variable forward(const Variable& x) const { return global_avg_pool(x); }
};

}  // namespace fsdp::nn
