// The layers of image models as plain loops in fp64, and what it takes to compare a model with them.
#pragma once

#include "nn/autograd.h"
#include "tests/support/state.h"

namespace fsdp::test::exact {

struct Images {
  explicit Images(const Shape& extents) : shape(extents), values(extents.numel()) {}
  Images(const Shape& extents, std::vector<double> elements) : shape(extents), values(std::move(elements)) {}

  int64_t index(int64_t image, int64_t row, int64_t column, int64_t channel) const {
    return ((image * shape[1] + row) * shape[2] + column) * shape[3] + channel;
  }

  Shape shape;  // [batch, height, width, channels]
  std::vector<double> values;
};

/// Zeros around the images keep it centred.
struct Window {
  int64_t size = 1;
  int64_t stride = 1;
  int64_t dilation = 1;
  int64_t groups = 1;
};

/// With the weight, and the bias if there is one, of the layer `name`. On images of one pixel it is a linear layer.
Images convolve(const Images& x, const ExactState& state, const std::string& name, const Window& window = {});
Images batch_norm(Images x, const ExactState& state, const std::string& name);
Images frozen_batch_norm(Images x, const ExactState& state, const std::string& name);
Images relu(Images x);
Images operator+(Images a, const Images& b);
/// To one pixel.
Images average(const Images& x);

/// all_close, where the absolute tolerance is `of_largest` times the largest expected magnitude. Fails if that is zero.
testing::AssertionResult close_at_scale(std::span<const float> actual, std::span<const float> expected, double relative,
                                        double of_largest);

}  // namespace fsdp::test::exact
