#include "kernels/attention/attention.h"
#include "kernels/selftest/bench.h"

namespace fsdp::selftest {
namespace {

/// `group_size` queries share each key and value.
Operation attention(Bench& b, k::DropoutMask mask, int64_t group_size = 1) {
  const Tensor qkv = b.random(sequences(b, group_size + 2));
  const Tensor y = b.zeros(sequences(b, group_size));
  const int64_t length = y.shape()[1];
  const Tensor log_sum_exp = b.floats({y.shape()[0], y.shape()[2] / kHeadSize, length});
  const double flops = 2 * static_cast<double>(y.numel() * length);  // Two products, each half masked.
  return {[=, &b] { k::attention(b.backend, y, log_sum_exp, qkv, mask); }, {y, log_sum_exp}, {qkv}, flops};
}

Operation attention_backward(Bench& b, k::DropoutMask mask, int64_t group_size = 1) {
  const Operation forward = done(attention(b, mask, group_size));
  const Tensor dy = b.random(forward.outputs[0].shape());
  const Tensor dqkv = b.zeros(forward.inputs[0].shape());
  const auto enqueue = [=, &b] {
    k::attention_backward(b.backend, dqkv, dy, forward.outputs[0], forward.outputs[1], forward.inputs[0], mask);
  };
  return {enqueue, {dqkv}, {}, 2.5 * forward.flops};
}

}  // namespace

std::vector<Check> attention_checks() {
  return {{"attention", [](Bench& b) { return attention(b, {}); }},
          {"attention backward", [](Bench& b) { return attention_backward(b, {}); }},
          {"attention, dropout", [](Bench& b) { return attention(b, kMask); }},
          {"attention backward, dropout", [](Bench& b) { return attention_backward(b, kMask); }},
          {"attention, grouped", [](Bench& b) { return attention(b, {}, 2); }},
          {"attention backward, grouped", [](Bench& b) { return attention_backward(b, {}, 2); }}};
}

}  // namespace fsdp::selftest
