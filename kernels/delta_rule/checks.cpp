#include <cmath>

#include "kernels/delta_rule/calls.h"
#include "kernels/delta_rule/delta_rule.h"
#include "kernels/selftest/bench.h"

namespace fsdp::selftest {
namespace {

/// Two value heads share each key head. Where there are enough rows, the heads are those of Qwen3.5 4B.
struct DeltaBench {
  DeltaBench(Bench& b, int64_t length)
      : size(std::min<int64_t>(width(b), 128)),
        settings{.key_heads = std::clamp<int64_t>(b.rows / 256, 1, 16), .key_size = size},
        gates(sequences(b, 1).with(1, length).with(2, 2 * settings.key_heads)),
        outputs(gates.with(2, gates[2] * size)),
        x{b.random(gates.with(2, 2 * outputs[2])), gate(b, [](float z) { return -0.02F * std::exp(z); }),
          gate(b, [](float z) { return 1 / (1 + std::exp(z)); })} {}

  Tensor gate(Bench& b, float (*of_normal)(float)) const {
    std::vector<float> values = b.read(b.random_floats(gates));
    std::ranges::transform(values, values.begin(), of_normal);
    return to_device(b.backend.device(), values, gates);
  }

  k::call::DeltaRuleInputs sizes() const {
    return {.sequences = {gates[0], gates[1]}, .value_heads = gates[2], .key_size = size, .value_size = size};
  }

  int64_t size;
  k::DeltaSettings settings;
  Shape gates, outputs;
  k::DeltaTensors x;
};

Operation delta_rule(Bench& b) {
  const DeltaBench rule(b, sequences(b, 1)[1]);
  const Tensor y = b.zeros(rule.outputs);
  return {[=, &b] { k::delta_rule(b.backend, y, rule.x, rule.settings); },
          {y},
          {rule.x.qkv},
          k::call::DeltaRule{.in = rule.sizes()}.flops()};
}

Operation delta_rule_step(Bench& b) {
  const DeltaBench rule(b, 1);
  const Tensor y = b.zeros(rule.outputs);
  const Tensor state = b.random_floats({rule.gates[0], rule.gates[2], rule.size, rule.size});
  return {[=, &b] { k::delta_rule(b.backend, y, rule.x, rule.settings, state); }, {y, state}, {state}};
}

Operation delta_rule_backward(Bench& b) {
  DeltaBench rule(b, sequences(b, 1)[1]);
  rule.settings.positions = document_positions(b);
  const Tensor dy = b.random(rule.outputs);
  const k::DeltaTensors dx{b.zeros(rule.x.qkv.shape()), b.floats(rule.gates), b.floats(rule.gates)};
  return {[=, &b] { k::delta_rule_backward(b.backend, dx, dy, rule.x, rule.settings); },
          {dx.qkv, dx.log_decay, dx.beta},
          {dy, rule.x.qkv},
          k::call::DeltaRuleBackward{.in = rule.sizes()}.flops()};
}

}  // namespace

std::vector<Check> delta_rule_checks() {
  return {
      {"delta_rule", delta_rule}, {"delta_rule backward", delta_rule_backward}, {"delta_rule, step", delta_rule_step}};
}

}  // namespace fsdp::selftest
