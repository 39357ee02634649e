#include "kernels/delta_rule/delta_rule.h"

#include "kernels/delta_rule/calls.h"
#include "kernels/operands.h"
#include "runtime/check.h"

namespace fsdp::kernels {
namespace {

/// `output` is y or its gradient.
call::DeltaRuleInputs delta_inputs(const Operands& use, Operands::Named output, const DeltaTensors& x,
                                   const DeltaSettings& settings) {
  const int64_t value_size = delta_value_size(x, settings);
  const Shape& gates = x.beta.shape();
  use.check_fit(output.tensor.shape() == gates.with(2, gates[2] * value_size), output, {"qkv", x.qkv},
                "the first must have the shape of the second's values");
  const int32_t* positions =
      settings.positions.defined() ? use.array<int32_t>({"positions", settings.positions}, gates.rows()) : nullptr;
  return {.qkv = use.in({"qkv", x.qkv}),
          .log_decay = use.array<float>({"log_decay", x.log_decay}, gates.numel()),
          .beta = use.array<float>({"beta", x.beta}, gates.numel()),
          .sequences = {gates[0], gates[1], positions},
          .key_heads = settings.key_heads,
          .value_heads = gates[2],
          .key_size = settings.key_size,
          .value_size = value_size};
}

}  // namespace

int64_t delta_value_size(const DeltaTensors& x, const DeltaSettings& settings) {
  const Shape &qkv = x.qkv.shape(), &gates = x.beta.shape();
  require(qkv.dims() == 3 && gates == qkv.with(2, gates.columns()) && x.log_decay.shape() == gates,
          "the delta rule needs qkv of [batch, length, width], and log_decay and beta of [batch, length, value heads], "
          "not {}, {} and {}",
          qkv, x.log_decay.shape(), gates);
  require(settings.key_heads > 0 && gates[2] > 0 && gates[2] % settings.key_heads == 0,
          "the delta rule needs a positive number of key heads that divides its {} value heads, not {}", gates[2],
          settings.key_heads);
  require(settings.key_size > 0 && settings.key_size <= call::kMostDeltaKeySize,
          "the delta rule takes key heads of a size from 1 to {}, not {}", call::kMostDeltaKeySize, settings.key_size);
  const int64_t values = qkv[2] - 2 * settings.key_heads * settings.key_size;
  require(values > 0 && values % gates[2] == 0,
          "the delta rule cannot divide a qkv of width {} into queries and keys of {} heads of size {}, and {} equal "
          "value heads",
          qkv[2], settings.key_heads, settings.key_size, gates[2]);
  return values / gates[2];
}

void delta_rule(Executor on, const Tensor& y, const DeltaTensors& x, const DeltaSettings& settings,
                const Tensor& state) {
  const Operands use("delta_rule", on);
  call::DeltaRule arguments{.y = use.out({"y", y}, x.qkv.dtype()), .in = delta_inputs(use, {"y", y}, x, settings)};
  const call::DeltaRuleInputs& in = arguments.in;
  if (state.defined()) {
    require(!settings.positions.defined(), "delta_rule takes positions or a state, but not both");
    arguments.state = use.array<float>({"state", state}, in.state_at(in.sequences.batch, 0));
  }
  if (y.numel() == 0) return;
  if (state.defined() && in.sequences.length == 1) {
    return use.launch(call::DeltaRuleStep{arguments.y, arguments.state, in});
  }
  use.launch(arguments);
}

void delta_rule_backward(Executor on, const DeltaTensors& dx, const Tensor& dy, const DeltaTensors& x,
                         const DeltaSettings& settings) {
  const Operands use("delta_rule_backward", on);
  const call::DeltaRuleBackward arguments{.dqkv = use.out({"dqkv", dx.qkv}, x.qkv.dtype()),
                                          .dlog_decay = use.array<float>({"dlog_decay", dx.log_decay}, x.beta.numel()),
                                          .dbeta = use.array<float>({"dbeta", dx.beta}, x.beta.numel()),
                                          .dy = use.in({"dy", dy}, x.qkv.dtype()),
                                          .in = delta_inputs(use, {"dy", dy}, x, settings)};
  use.check_same_shape({"dqkv", dx.qkv}, {"qkv", x.qkv});
  if (dy.numel() > 0) use.launch(arguments);
}

}  // namespace fsdp::kernels
