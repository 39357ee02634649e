// A dropless mixture of experts, and the parts from which to build another:
//
//     const nn::Routes routes(nn::softmax(router(x), -1), /*per_token=*/8);
//     const nn::Variable rows = nn::grouped_linear(nn::dispatch(x, routes), weights, routes);
//     return nn::combine(rows, routes.scores(), routes);
//
// Every token reaches all the experts that it chose. Shapes follow from the number of tokens alone, and the host never
// learns the choices. So it never waits for the device, plans are exact, and ranks may route as they like.
#pragma once

#include <utility>
#include <vector>

#include "fsdp/nn/module.h"
#include "fsdp/nn/transformer.h"

namespace fsdp::nn {

/// The experts that each token chose. Each choice has a row in a matrix that is sorted by expert, and then by token.
class Routes {
 public:
  /// `scores` is [..., experts], and each token chooses its `per_token` largest, as topk does.
  Routes(const Variable& scores, int64_t per_token);

  /// These return the chosen scores, which are differentiable, and their int32 experts. Both are [..., per_token].
  const Variable& scores() const { return scores_; }
  const Variable& experts() const { return experts_; }
  /// Returns how many tokens chose each expert, in fp32.
  const Variable& counts() const { return counts_; }

  /// Returns the row of each choice, as int32 of [..., per_token].
  const Variable& positions() const { return positions_; }
  /// Returns each expert's first row and then the number of rows, as int32.
  const Variable& offsets() const { return offsets_; }

 private:
  Variable scores_, experts_, counts_, positions_, offsets_;
};

/// Copies each token of x, which is [..., width], to the rows of its choices. The result is [tokens * per_token,
/// width].
Variable dispatch(const Variable& x, const Routes& routes);
/// Applies to each row the linear layer of its expert. `weights` is [experts, outputs, inputs], and those of an expert
/// that no token chose are not read. Dtypes are settled as in `linear`.
Variable grouped_linear(const Variable& rows, const Variable& weights, const Routes& routes);
/// Gives each token the sum of its rows, each times its element of `weights`, which is [..., per_token]. The sum is
/// taken in fp32, and has the rows' dtype.
Variable combine(const Variable& rows, const Variable& weights, const Routes& routes);

struct ExpertOptions {
  int64_t width = 0;
  int64_t hidden_width = 0;  // It is the width inside one expert.
  int64_t experts = 0;
  int64_t per_token = 0;
  bool normalize = false;  // If it is set, a token's chosen probabilities are scaled to a sum of 1: norm_topk_prob.
  Gate gate = Gate::kSilu;
  Init init = Init::normal(0.02F);
};

/// The sparse block of Qwen3-MoE, with the parameters that transformers 5 gives it: a softmax router, and gated MLPs.
class MixtureOfExperts : public Module {
 public:
  explicit MixtureOfExperts(const ExpertOptions& options);

  /// Returns the result and the layer's routing, which is fp32 of [2, experts]. Its row 0 counts the tokens that chose
  /// each expert. Row 1 sums each expert's probability over all tokens, and is differentiable.
  std::pair<Variable, Variable> forward(const Variable& x) const;

  Parameter router;   // "gate.weight" is [experts, width].
  Parameter gate_up;  // "experts.gate_up_proj" is [experts, 2 * hidden_width, width].
  Parameter down;     // "experts.down_proj" is [experts, width, hidden_width].

 private:
  ExpertOptions options_;
};

// These take the routings of one or more layers for one batch, and give a scalar on the device.

/// The load-balancing loss of Switch Transformer, with the layers pooled as in transformers. It is `per_token` when the
/// load is even, and 0 for a batch of no `tokens`.
Variable balancing_loss(const std::vector<Variable>& routings, int64_t tokens);
/// The rows of a layer's busiest expert over an even share, averaged over the layers. It is 0 for no tokens.
Variable busiest_load(const std::vector<Variable>& routings);
/// The share of all the layers' experts that got no row. It is 1 for no tokens.
Variable idle_share(const std::vector<Variable>& routings);

}  // namespace fsdp::nn
