// Direct preference optimisation (DPO), as an objective for a PreferenceDataset:
//
//     const auto pairs = fsdp::data::open_preferences(job, {"pairs.jsonl"}, tokenizer);
//     const auto model = [] { return models::load("run/model"); };
//     fsdp::Trainer(job, model, *pairs, fsdp::Dpo{.beta = 0.1}, {.out = "dpo"}).run();
//
// The reference is the model that the run starts from, and no second one is held. If only new adapters train, it is the
// model without them. Otherwise the trainer scores all pairs before the first step, and its checkpoints keep that.
#pragma once

#include "fsdp/objective.h"

namespace fsdp {

/// The loss is a mean over pairs, as are the metrics reward_chosen, reward_rejected, reward_margin and reward_accuracy.
/// The model must take documents. A trainer switches its dropout off, which would only add noise to the margin.
struct Dpo {
  /// In a loop of your own, set Batch::reference to the score() of the reference first.
  template <class M>
  Loss operator()(const nn::Handle<M>& model, const Batch& batch) const {
    return loss(score(model, batch), batch.reference);
  }

  /// Returns the log-probabilities of the chosen and the rejected answers, as fp32 of [pairs, 2].
  template <TakesDocuments M>
  static nn::Variable score(const nn::Handle<M>& model, const Batch& batch) {
    const nn::Targets targets = targets_of(batch);
    if constexpr (requires { model->forward(batch.inputs, batch.documents, targets, nn::EachTarget()); }) {
      return sum_by_answer(-model(batch.inputs, batch.documents, targets, nn::EachTarget()), batch);
    } else {
      return sum_by_answer(log_probabilities(model(batch.inputs, batch.documents), targets), batch);
    }
  }

  Loss loss(const nn::Variable& scores, const nn::Variable& reference) const;

  bool takes_packed(const auto& /*model*/) const { return true; }
  int64_t count(const Dataset& /*data*/, int64_t /*sample*/) const { return 1; }

  /// The higher it is, the nearer the model stays to the reference.
  double beta = 0.1;

 private:
  static nn::Targets targets_of(const Batch& batch);
  static nn::Variable log_probabilities(const nn::Variable& logits, const nn::Targets& targets);
  static nn::Variable sum_by_answer(const nn::Variable& of_targets, const Batch& batch);
};

}  // namespace fsdp
