#include "kernels/pooling/pooling.h"
#include "kernels/selftest/bench.h"

namespace fsdp::selftest {
namespace {

constexpr PoolWindow kWindow{.size = 3, .stride = 2, .padding = 1};

Operation max_pool(Bench& b) {
  const Tensor x = b.random(images(b));
  const Tensor y = b.zeros(k::pooled_shape(x.shape(), kWindow));
  const Tensor winners = b.zeros_as(DType::kBFloat16, y.shape());
  return {[=, &b] { k::max_pool(b.backend, y, winners, x, kWindow); }, {y, winners}, {x}};
}

Operation max_pool_backward(Bench& b) {
  const Tensor winners = done(max_pool(b)).outputs[1];
  const Tensor dy = b.random(winners.shape());
  const Tensor dx = b.zeros(images(b));
  return {[=, &b] { k::max_pool_backward(b.backend, dx, dy, winners, kWindow); }, {dx}, {dy, winners}};
}

Operation average_pool(Bench& b, const PoolWindow& window) {
  const Tensor x = b.random(images(b));
  const Tensor y = b.zeros(k::pooled_shape(x.shape(), window));
  return {[=, &b] { k::average_pool(b.backend, y, x, window); }, {y}, {x}};
}

Operation average_pool_backward(Bench& b) {
  const Tensor dy = b.random(k::pooled_shape(images(b), kWindow));
  const Tensor dx = b.zeros(images(b));
  return {[=, &b] { k::average_pool_backward(b.backend, dx, dy, kWindow); }, {dx}, {dy}};
}

Operation gate_channels(Bench& b) {
  const Tensor x = b.random(images(b));
  const Tensor gate = b.random({x.shape()[0], channels(b)});
  const Tensor y = b.zeros(images(b));
  return {[=, &b] { k::gate_channels(b.backend, y, x, gate); }, {y}, {x, gate}};
}

Operation gate_channels_backward(Bench& b) {
  const std::vector<Tensor> in{b.random(images(b)), b.random(images(b)), b.random({images(b)[0], channels(b)})};
  const Tensor dx = b.zeros(images(b));
  const Tensor dgate = b.zeros(in[2].shape());
  return {[=, &b] { k::gate_channels_backward(b.backend, dx, dgate, in[0], in[1], in[2]); }, {dx, dgate}, in};
}

}  // namespace

std::vector<Check> pooling_checks() {
  return {{"max_pool", max_pool},
          {"max_pool backward", max_pool_backward},
          {"average_pool", [](Bench& b) { return average_pool(b, kWindow); }},
          {"average_pool, global", [](Bench& b) { return average_pool(b, {.size = side(b)}); }},
          {"average_pool backward", average_pool_backward},
          {"gate_channels", gate_channels},
          {"gate_channels backward", gate_channels_backward}};
}

}  // namespace fsdp::selftest
