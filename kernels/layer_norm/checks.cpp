#include "kernels/layer_norm/layer_norm.h"
#include "kernels/selftest/bench.h"

namespace fsdp::selftest {
namespace {

Operation layer_norm(Bench& b) {
  const Tensor x = b.random(narrow(b));
  const Tensor weight = b.random({width(b)});
  const Tensor bias = b.random({width(b)});
  const Tensor y = b.zeros(narrow(b));
  const Tensor statistics = b.floats({b.rows, 2});
  return {[=, &b] { k::layer_norm(b.backend, y, statistics, x, weight, bias, 1e-5F); }, {y, statistics}, {x, weight}};
}

Operation layer_norm_backward(Bench& b) {
  const Operation forward = done(layer_norm(b));
  const Tensor dy = b.random(narrow(b));
  const Tensor dx = b.zeros(narrow(b));
  const Tensor dweight = b.floats({width(b)});
  const Tensor dbias = b.floats({width(b)});
  const auto enqueue = [=, &b] {
    k::layer_norm_backward(b.backend, dx, dweight, dbias, dy, forward.inputs[0], forward.outputs[1], forward.inputs[1]);
  };
  return {enqueue, {dx, dweight, dbias}, {dy, forward.inputs[0]}};
}

}  // namespace

std::vector<Check> layer_norm_checks() {
  return {{"layer_norm", layer_norm}, {"layer_norm backward", layer_norm_backward}};
}

}  // namespace fsdp::selftest
