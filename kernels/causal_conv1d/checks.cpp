#include "kernels/causal_conv1d/causal_conv1d.h"
#include "kernels/selftest/bench.h"

namespace fsdp::selftest {
namespace {

constexpr int64_t kConv1dTaps = 4;

Operation causal_conv1d(Bench& b) {
  const Tensor x = b.random(sequences(b, 4));
  const Tensor weight = b.random({x.shape().columns(), 1, kConv1dTaps}, 0.5F);
  const Tensor y = b.zeros(x.shape());
  const k::Conv1dHistory history{b.random(x.shape().with(1, kConv1dTaps - 1)),
                                 b.zeros(x.shape().with(1, kConv1dTaps - 1))};
  return {[=, &b] { k::causal_conv1d(b.backend, y, x, weight, {}, history); }, {y, history.after}, {x, weight}};
}

Operation causal_conv1d_backward(Bench& b) {
  const Tensor x = b.random(sequences(b, 4));
  const Tensor weight = b.random({x.shape().columns(), 1, kConv1dTaps}, 0.5F);
  const Tensor positions = document_positions(b);
  const Tensor dy = b.random(x.shape());
  const Tensor dx = b.zeros(x.shape());
  const Tensor dweight = b.floats(weight.shape());
  return {
      [=, &b] { k::causal_conv1d_backward(b.backend, dx, dweight, dy, x, weight, positions); }, {dx, dweight}, {dy, x}};
}

}  // namespace

std::vector<Check> causal_conv1d_checks() {
  return {{"causal_conv1d", causal_conv1d}, {"causal_conv1d backward", causal_conv1d_backward}};
}

}  // namespace fsdp::selftest
