#include "kernels/convolution/convolution.h"
#include "kernels/selftest/bench.h"

namespace fsdp::selftest {
namespace {

struct Layer {
  int64_t taps;
  ConvolutionOptions options;
  int64_t inputs = 0;  // 0 means as many input channels as output channels.
};

constexpr Layer kPlain{3, {.padding = 1}};
constexpr Layer kStem{7, {.stride = 2, .padding = 3}, 3};
constexpr Layer kShortcut{1, {.stride = 2}};
constexpr Layer kGrouped{3, {.padding = 2, .dilation = 2, .groups = 2}};

/// A layer's three tensors. Each pass writes one of them, or its gradient.
struct Convolved {
  Convolved(Bench& b, const Layer& layer)
      : x(b.random(images(b).with(3, layer.inputs > 0 ? layer.inputs : channels(b)))),
        weight(b.random({channels(b), x.shape()[3] / layer.options.groups, layer.taps, layer.taps}, 0.05F)),
        y(b.random(k::convolved_shape(x.shape(), weight.shape(), layer.options))) {}

  double flops() const { return 2 * static_cast<double>(y.shape().rows() * weight.numel()); }

  Tensor x, weight, y;
};

Check convolution(std::string_view name, const Layer& layer) {
  return {name, [layer](Bench& b) -> Operation {
            const Convolved c(b, layer);
            return {[=, &b] { k::convolution(b.backend, c.y, c.x, c.weight, layer.options); }, {c.y}, {}, c.flops()};
          }};
}

Check convolution_backward(std::string_view name, const Layer& layer) {
  return {name, [layer](Bench& b) -> Operation {
            const Convolved c(b, layer);
            const Tensor dx = b.random(c.x.shape());
            const Tensor dweight = b.random_floats(c.weight.shape());
            const auto enqueue = [=, &b] {
              k::convolution_backward_input(b.backend, {dx, k::Write::kAdd}, c.y, c.weight, layer.options);
              k::convolution_backward_weight(b.backend, {dweight, k::Write::kAdd}, c.y, c.x, layer.options);
            };
            return {enqueue, {dx, dweight}, {}, 2 * c.flops()};
          }};
}

}  // namespace

std::vector<Check> convolution_checks() {
  return {convolution("conv", kPlain),
          convolution_backward("conv backward", kPlain),
          convolution("conv, stem", kStem),
          convolution_backward("conv backward, stem", kStem),
          convolution("conv, shortcut", kShortcut),
          convolution_backward("conv backward, shortcut", kShortcut),
          convolution("conv, grouped", kGrouped),
          convolution_backward("conv backward, grouped", kGrouped)};
}

}  // namespace fsdp::selftest
