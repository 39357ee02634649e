#include "kernels/rms_norm/rms_norm.h"
#include "kernels/selftest/bench.h"

namespace fsdp::selftest {
namespace {

Operation rms_norm(Bench& b) {
  const Tensor x = b.random(narrow(b));
  const Tensor weight = b.random({width(b)});
  const Tensor y = b.zeros(narrow(b));
  const Tensor inverse_rms = b.floats({b.rows});
  return {[=, &b] { k::rms_norm(b.backend, y, inverse_rms, x, weight, 1e-5F); }, {y, inverse_rms}, {x, weight}};
}

Operation rms_norm_backward(Bench& b) {
  const Operation forward = done(rms_norm(b));
  const Tensor dy = b.random(narrow(b));
  const Tensor dx = b.zeros(narrow(b));
  const Tensor dweight = b.floats({width(b)});
  const auto enqueue = [=, &b] {
    k::rms_norm_backward(b.backend, dx, dweight, dy, forward.inputs[0], forward.outputs[1], forward.inputs[1]);
  };
  return {enqueue, {dx, dweight}, {dy, forward.inputs[0]}};
}

}  // namespace

std::vector<Check> rms_norm_checks() { return {{"rms_norm", rms_norm}, {"rms_norm backward", rms_norm_backward}}; }

}  // namespace fsdp::selftest
