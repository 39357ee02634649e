#include "kernels/distributions/distributions.h"
#include "kernels/selftest/bench.h"

namespace fsdp::selftest {
namespace {

/// Samples by SwAV's prototypes.
Shape scores(const Bench& b) { return {b.rows, std::min<int64_t>(b.rows, 3000)}; }

Operation log_softmax(Bench& b) {
  const Tensor x = b.random(scores(b));
  const Tensor shift = b.random({x.shape().columns()});
  const Tensor y = b.zeros(scores(b));
  return {[=, &b] { k::log_softmax(b.backend, y, x, 2, shift); }, {y}, {x}};
}

Operation log_sum_exp_columns(Bench& b) {
  const Tensor x = b.random(scores(b));
  const Tensor y = b.zeros({x.shape().columns()});
  return {[=, &b] { k::log_sum_exp_columns(b.backend, y, x, 2); }, {y}, {x}};
}

Operation soft_cross_entropy(Bench& b) {
  const Tensor log_p = done(log_softmax(b)).outputs[0];
  const Tensor log_q = done(log_softmax(b)).outputs[0];
  const Tensor losses = b.zeros({b.rows});
  return {[=, &b] { k::soft_cross_entropy(b.backend, losses, log_p, log_q); }, {losses}, {log_p, log_q}};
}

Operation soft_cross_entropy_backward(Bench& b) {
  const std::vector<Tensor> in = soft_cross_entropy(b).inputs;
  const Tensor dloss = b.random({});
  const Tensor dx = b.zeros(scores(b));
  return {[=, &b] { k::soft_cross_entropy_backward(b.backend, dx, dloss, in[0], in[1], 2); }, {dx}, in};
}

}  // namespace

std::vector<Check> distributions_checks() {
  return {{"log_softmax", log_softmax, true},
          {"log_sum_exp_columns", log_sum_exp_columns, true},
          {"soft_cross_entropy", soft_cross_entropy, true},
          {"soft_cross_entropy backward", soft_cross_entropy_backward, true}};
}

}  // namespace fsdp::selftest
