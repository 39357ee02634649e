// The operations of layers and losses; math.h has general arithmetic. Dimension 0 is the batch, and features come last.
// A batch may be empty.
#pragma once

#include <optional>

#include "fsdp/core/operations.h"
#include "fsdp/nn/documents.h"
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
/// A thin product, `scale * linear(x, weight)`, that is added to another in place, as LoRA's is. Without `x` there is
/// none.
struct LowRank {
  Variable x{}, weight{};
  float scale = 1;
};
Variable linear(const Variable& x, const Variable& weight, const Variable& bias = {},
                WeightLayout layout = WeightLayout::kOutIn, const LowRank& low_rank = {});
/// These are `residual + linear(...)` and `activate(linear(...), activation)`, each of which a GPU does in one kernel.
Variable linear_add(const Variable& residual, const Variable& x, const Variable& weight, const Variable& bias = {},
                    WeightLayout layout = WeightLayout::kOutIn, const LowRank& low_rank = {});
Variable linear_activate(Activation activation, const Variable& x, const Variable& weight, const Variable& bias = {},
                         WeightLayout layout = WeightLayout::kOutIn);
Variable layer_norm(const Variable& x, const Variable& weight, const Variable& bias, float epsilon = 1e-5F);
/// The ids are int32. Looking up the row `padding` gives it no gradient, as with PyTorch's padding_idx.
Variable embedding(const Variable& ids, const Variable& table, std::optional<int32_t> padding = {});
/// Causal attention() of transformer.h on one packed input, without copying it apart. qkv is [batch, length, 3 *
/// width]: all queries, then all keys, then all values. The result is [batch, length, width].
Variable causal_attention(const Variable& qkv, int64_t heads, float dropout = 0, const Documents& documents = {});

// Losses are fp32 sums. A job averages gradients over its ranks, so divide by this rank's count, as in
// backward(1.0 / count). Where the ranks' counts differ, set sum_gradients, and divide by their total. Targets get no
// gradient.

/// The targets are int32, one for each row of logits, or kIgnoreTarget.
Variable cross_entropy_sum(const Variable& logits, const Variable& targets);
Variable squared_error_sum(const Variable& x, const Variable& target);

/// What a language model is to predict.
struct Targets {
  /// They are int32, one for each token, or kIgnoreTarget.
  Variable ids{};
  /// If given, this int32 vector lists the tokens whose targets count, by their index in the batch. The others then
  /// cost nothing.
  Variable rows{};
};

/// Says when linear_cross_entropy_sum computes its result.
enum class LossTiming : uint8_t {
  /// Backward then computes the logits again, unless they were one chunk.
  kInForward,
  /// Each chunk of logits is computed once, and gives its loss and its gradients together. All that can be done with
  /// the result is to call backward() on it, and then to read it. A result that needs no gradient is computed at once.
  kInBackward,
};

struct HeadOptions {
  LossTiming timing = LossTiming::kInForward;
  WeightLayout layout = WeightLayout::kOutIn;
  /// The most logits that exist at once, unless 8 rows take more. Each chunk reads the weight and adds to its gradient,
  /// which takes hundreds of rows to pay for, and more on a GPU. So the default is 256 MiB, and on a GPU 448 MiB.
  std::optional<int64_t> chunk_bytes{};
  /// An fp32 scalar to add to the result, which under kInBackward cannot be done afterwards.
  Variable penalty{};
  LowRank low_rank{};
};

/// This is cross_entropy_sum(linear(x, weight, bias), targets.ids), a chunk of rows at a time.
Variable linear_cross_entropy_sum(const Variable& x, const Variable& weight, const Variable& bias,
                                  const Targets& targets, const HeadOptions& options = {});
/// Likewise returns an fp32 vector with the cross-entropy of each of `targets.rows`, or without those of each token. It
/// takes no penalty, and computes in forward.
Variable linear_cross_entropy(const Variable& x, const Variable& weight, const Variable& bias, const Targets& targets,
                              const HeadOptions& options = {});
/// As an argument of a head or a language model, this asks for that vector.
struct EachTarget {};

}  // namespace fsdp::nn
