#include "kernels/elementwise/elementwise.h"
#include "kernels/selftest/bench.h"

namespace fsdp::selftest {
namespace {

/// y = f(x) on the widest activation.
Check map(std::string_view name, void (*kernel)(Backend&, const Tensor& y, const Tensor& x)) {
  return {name, [kernel](Bench& b) -> Operation {
            const Tensor x = b.random(wide(b));
            const Tensor y = b.zeros(wide(b));
            return {[=, &b] { kernel(b.backend, y, x); }, {y}, {x}};
          }};
}

Operation fill(Bench& b) {
  const Tensor y = b.zeros(wide(b));
  return {[=, &b] { k::fill(b.backend, y, 0.5F); }, {y}};
}

Operation fill_random(Bench& b) {
  const Tensor y = b.floats(wide(b));
  return {[=, &b] { k::fill_random(b.backend, y, 3, {.key = 2}); }, {y}};
}

Operation copy_image_rows(Bench& b) {
  const Tensor x = b.random(images(b));
  const Tensor y = b.zeros(images(b).with(1, side(b) + 2));
  return {[=, &b] { k::copy_image_rows(b.backend, y, 1, x, 0, side(b)); }, {y}, {x}};
}

template <Activation kActivation>
void activate(Backend& on, const Tensor& y, const Tensor& x) {
  k::activate(on, y, x, kActivation);
}

template <Activation kActivation>
void activate_backward(Backend& on, const Tensor& y, const Tensor& x) {
  k::activate_backward(on, y, x, x, kActivation);
}

}  // namespace

std::vector<Check> elementwise_checks() {
  return {{"fill", fill},
          {"fill_random", fill_random, true},
          map("scale", [](Backend& on, const Tensor& y, const Tensor& x) { k::scale(on, y, x, 0.3F); }),
          map("add", [](Backend& on, const Tensor& y,
                        const Tensor& x) { k::add(on, y, x, x.flatten().slice(0, x.shape()[1])); }),
          map("dropout", [](Backend& on, const Tensor& y, const Tensor& x) { k::dropout(on, y, x, kMask); }),
          map("gelu", activate<Activation::kGelu>),
          map("gelu backward", activate_backward<Activation::kGelu>),
          map("gelu tanh", activate<Activation::kGeluTanh>),
          map("gelu tanh backward", activate_backward<Activation::kGeluTanh>),
          map("relu", activate<Activation::kRelu>),
          map("relu backward", activate_backward<Activation::kRelu>),
          {"copy_image_rows", copy_image_rows}};
}

}  // namespace fsdp::selftest
