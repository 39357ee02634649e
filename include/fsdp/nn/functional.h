// The operations of layers and losses; math.h has general arithmetic. Dimension 0 is the batch, and features come last.
// A batch may be empty.
#pragma once

#include <optional>

#include "fsdp/core/operations.h"
#include "fsdp/nn/math.h"

namespace fsdp::nn {

Variable activate(const Variable& x, Activation activation);
inline Variable gelu(const Variable& x) { return activate(x, Activation::kGelu); }
inline Variable relu(const Variable& x) { return activate(x, Activation::kRelu); }
/// Masks differ between calls and between ranks, and follow from the seed.
Variable dropout(const Variable& x, float probability);

enum class WeightLayout : uint8_t {
  kOutIn,  // As in PyTorch's Linear.
  kInOut,  // As in GPT-2's files.
};
Variable linear(const Variable& x, const Variable& weight, const Variable& bias = {},
                WeightLayout layout = WeightLayout::kOutIn);
/// These are `residual + linear(...)` and `activate(linear(...), activation)`, each of which a GPU does in one kernel.
Variable linear_add(const Variable& residual, const Variable& x, const Variable& weight, const Variable& bias = {},
                    WeightLayout layout = WeightLayout::kOutIn);
Variable linear_activate(Activation activation, const Variable& x, const Variable& weight, const Variable& bias = {},
                         WeightLayout layout = WeightLayout::kOutIn);
Variable layer_norm(const Variable& x, const Variable& weight, const Variable& bias, float epsilon = 1e-5F);
/// The ids are int32. Looking up the row `padding` gives it no gradient, as with PyTorch's padding_idx.
Variable embedding(const Variable& ids, const Variable& table, std::optional<int32_t> padding = {});
/// Causal attention() of transformer.h on one packed input, without copying it apart. qkv is [batch, length, 3 *
/// width]: all queries, then all keys, then all values. The result is [batch, length, width].
Variable causal_attention(const Variable& qkv, int64_t heads, float dropout = 0);

// Losses are fp32 sums. A job averages gradients over its ranks, so divide by this rank's count, as in
// backward(1.0 / count). Where the ranks' counts differ, set sum_gradients, and divide by their total. Targets get no
// gradient.

/// The targets are int32, one for each row of logits, or kIgnoreTarget.
Variable cross_entropy_sum(const Variable& logits, const Variable& targets);
Variable squared_error_sum(const Variable& x, const Variable& target);

}  // namespace fsdp::nn
