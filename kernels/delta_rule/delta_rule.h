// The gated delta rule of Gated DeltaNet. calls.h has its formulas.
#pragma once

#include "kernels/operation.h"

namespace fsdp::kernels {

/// The inputs of the rule, or their gradients.
struct DeltaTensors {
  Tensor qkv;              // [B, T, W]: a token's query heads, then its key heads, then its value heads.
  Tensor log_decay, beta;  // Each is fp32, [B, T, value heads].
};

struct DeltaSettings {
  /// Queries have these too. Each key head serves a group of consecutive value heads.
  int64_t key_heads, key_size;
  /// These are optional, int32, and have each token's position within its document. Each document starts from zeros.
  Tensor positions;
};

/// y is [B, T, value heads * value size]. Without positions, each row may start from a `state` of fp32, [B, value
/// heads, key size, value size], which is then replaced by the state after the row.
void delta_rule(Executor on, const Tensor& y, const DeltaTensors& x, const DeltaSettings& settings,
                const Tensor& state = {});
void delta_rule_backward(Executor on, const DeltaTensors& dx, const Tensor& dy, const DeltaTensors& x,
                         const DeltaSettings& settings);

/// Checks the shapes of the inputs, and returns the size of a value head.
int64_t delta_value_size(const DeltaTensors& x, const DeltaSettings& settings);

}  // namespace fsdp::kernels
