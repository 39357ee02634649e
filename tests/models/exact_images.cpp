#include "tests/models/exact_images.h"

#include <algorithm>
#include <cmath>

#include "fsdp/nn/functional.h"

namespace fsdp::test::exact {
namespace {

Images normalize(Images x, const ExactState& state, const std::string& name, const std::vector<double>& mean,
                 const std::vector<double>& variance) {
  const std::vector<double>& weight = state.at(name + ".weight");
  const std::vector<double>& bias = state.at(name + ".bias");
  for (size_t i = 0; i < x.values.size(); ++i) {
    const size_t c = i % weight.size();
    x.values[i] = (x.values[i] - mean[c]) / std::sqrt(variance[c]) * weight[c] + bias[c];
  }
  return x;
}

}  // namespace

Images convolve(const Images& x, const ExactState& state, const std::string& name, const Window& window) {
  const auto [size, stride, dilation, groups] = window;
  const std::vector<double>& weight = state.at(name + ".weight");
  const auto bias = state.find(name + ".bias");
  const int64_t inputs = x.shape[3] / groups;
  const int64_t outputs = std::ssize(weight) / (inputs * size * size);
  const int64_t height = (x.shape[1] - 1) / stride + 1;
  const int64_t width = (x.shape[2] - 1) / stride + 1;
  Images y({x.shape[0], height, width, outputs});
  for (int64_t i = 0; i < y.shape.numel(); ++i) {
    const int64_t output = i % outputs;
    const int64_t pixel = i / outputs;
    if (bias != state.end()) y.values[i] = bias->second[output];
    for (int64_t tap = 0; tap < size * size; ++tap) {
      const int64_t row = pixel / width % height * stride + (tap / size - size / 2) * dilation;
      const int64_t column = pixel % width * stride + (tap % size - size / 2) * dilation;
      if (row < 0 || row >= x.shape[1] || column < 0 || column >= x.shape[2]) continue;
      const int64_t first = x.index(pixel / width / height, row, column, output / (outputs / groups) * inputs);
      for (int64_t input = 0; input < inputs; ++input) {
        y.values[i] += x.values[first + input] * weight[(output * inputs + input) * size * size + tap];
      }
    }
  }
  return y;
}

Images batch_norm(Images x, const ExactState& state, const std::string& name) {
  const int64_t channels = x.shape[3];
  const auto count = static_cast<double>(x.shape.rows());
  std::vector<double> mean(channels), variance(channels, 1e-5);
  for (int64_t i = 0; i < x.shape.numel(); ++i) mean[i % channels] += x.values[i] / count;
  for (int64_t i = 0; i < x.shape.numel(); ++i) {
    variance[i % channels] += std::pow(x.values[i] - mean[i % channels], 2) / count;
  }
  return normalize(std::move(x), state, name, mean, variance);
}

Images frozen_batch_norm(Images x, const ExactState& state, const std::string& name) {
  return normalize(std::move(x), state, name, state.at(name + ".running_mean"), state.at(name + ".running_var"));
}

Images relu(Images x) {
  for (double& value : x.values) value = std::max(value, 0.0);
  return x;
}

Images operator+(Images a, const Images& b) {
  EXPECT_EQ(a.shape, b.shape);
  for (size_t i = 0; i < a.values.size(); ++i) a.values[i] += b.values.at(i);
  return a;
}

Images average(const Images& x) {
  const int64_t pixels = x.shape[1] * x.shape[2];
  const int64_t channels = x.shape[3];
  Images y({x.shape[0], 1, 1, channels});
  for (int64_t i = 0; i < x.shape.numel(); ++i) {
    y.values[i / channels / pixels * channels + i % channels] += x.values[i] / static_cast<double>(pixels);
  }
  return y;
}

testing::AssertionResult close_at_scale(std::span<const float> actual, std::span<const float> expected, double relative,
                                        double of_largest) {
  double largest = 0;
  for (const double value : expected) largest = std::max(largest, std::abs(value));
  if (largest == 0 || std::isinf(largest)) return testing::AssertionFailure() << "the largest expected is " << largest;
  return all_close(actual, std::vector<double>(expected.begin(), expected.end()), relative, of_largest * largest);
}

}  // namespace fsdp::test::exact
