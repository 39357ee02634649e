#include "fsdp/dpo.h"

#include <cmath>

#include "runtime/check.h"

namespace fsdp {

nn::Targets Dpo::targets_of(const Batch& batch) {
  const size_t answers = batch.documents.lengths().size();
  require(batch.target_rows.defined() && answers % 2 == 0 && (answers > 0 || batch.inputs.shape().numel() == 0),
          "DPO needs packed pairs of a chosen and a rejected answer. Give it a PreferenceDataset");
  return {batch.targets, batch.target_rows};
}

nn::Variable Dpo::log_probabilities(const nn::Variable& logits, const nn::Targets& targets) {
  const int64_t tokens = targets.ids.shape().numel();
  const nn::Variable rows = nn::reshape(nn::cast(logits, DType::kFloat32), {tokens, logits.shape().columns()});
  const nn::Variable ids = nn::clamp_min(nn::reshape(targets.ids, {tokens, 1}), 0);
  return nn::gather(nn::reshape(nn::gather(rows, 1, ids), {tokens}) - nn::logsumexp(rows, 1), 0, targets.rows);
}

nn::Variable Dpo::sum_by_answer(const nn::Variable& of_targets, const Batch& batch) {
  const auto answers = static_cast<int32_t>(batch.documents.lengths().size());
  if (answers == 0) return nn::reshape(of_targets, {0, 2});
  const nn::Variable& ids = batch.documents.ids();
  const nn::Variable answer_of = nn::gather(nn::reshape(ids, {ids.shape().numel()}), 0, batch.target_rows);
  const nn::Variable belongs = nn::eq(nn::unsqueeze(nn::arange(ids.context(), answers), 1), answer_of);
  return nn::reshape(nn::sum(belongs * of_targets, 1), {answers / 2, 2});
}

Loss Dpo::loss(const nn::Variable& scores, const nn::Variable& reference) const {
  require(beta > 0 && std::isfinite(beta), "DPO's beta is {}. Give a positive number", beta);
  require(reference.defined() && reference.shape() == scores.shape(),
          "DPO has no reference for the batch. Set Batch::reference to Dpo::score of the starting model, under NoGrad");
  const nn::Variable rewards = beta * (scores - nn::detach(reference));
  const nn::Variable chosen = nn::slice(rewards, 0, 1, 1);
  const nn::Variable rejected = nn::slice(rewards, 1, 1, 1);
  const nn::Variable margins = chosen - rejected;
  const auto total = [](const nn::Variable& terms) { return nn::sum(nn::cast(nn::detach(terms), DType::kFloat32)); };
  return {-nn::sum(nn::log_sigmoid(margins)),
          {{"reward_chosen", total(chosen)},
           {"reward_rejected", total(rejected)},
           {"reward_margin", total(margins)},
           {"reward_accuracy", total(margins > 0)}}};
}

}  // namespace fsdp
