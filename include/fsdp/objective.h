// Objectives, which turn a batch into a loss. An objective is anything that can be called like this one:
//
//     const auto absolute_error = [](const auto& model, const fsdp::Batch& batch) {
//       return nn::sum(nn::abs(model(batch.inputs) - batch.targets));
//     };
//
// It returns a sum over the batch, as a Variable or as a Loss with metrics. The trainer divides by the step's count of
// terms, which is the dataset's count of targets unless the objective has a count of its own:
//
//     int64_t count(const fsdp::Dataset& data, int64_t sample) const;
//
// A SequenceDataset's batches are padded, unless the objective says that it passes Batch::documents on to the model:
//
//     bool takes_packed(const auto& model) const { return true; }
//
// A batch may have no rows, and the objective must call the model on it all the same. Its result is then ignored.
#pragma once

#include <functional>

#include "fsdp/data.h"
#include "fsdp/nn/functional.h"
#include "fsdp/nn/loss.h"
#include "fsdp/nn/module.h"

namespace fsdp {

/// Returns a scalar with the number of rows of `logits` whose largest entry is at their target. It waits for the
/// device.
nn::Variable count_correct(const nn::Variable& logits, const nn::Variable& targets);

/// A model that keeps each document of a packed batch to itself, and returns logits.
template <class M>
concept TakesDocuments = requires(M& model, const nn::Variable& tokens, const nn::Documents& documents) {
  model.forward(tokens, documents);
};

/// One that can also return the sum of its cross-entropies or a Loss, as a models::LanguageModel does.
template <class M>
concept TakesTargets = TakesDocuments<M> &&
    requires(M& model, const nn::Variable& tokens, const nn::Documents& documents, const nn::Targets& targets) {
  model.forward(tokens, documents, targets, nn::LossTiming::kInForward);
};

/// For next-token prediction and for classification. The model returns logits, and the targets are int32. It gets
/// packed batches if it TakesDocuments, and computes the loss itself if it TakesTargets.
struct CrossEntropy {
  template <class M>
  Loss operator()(const nn::Handle<M>& model, const Batch& batch) const {
    const bool counts_correct = accuracy && !model->training();
    if constexpr (TakesTargets<M>) {
      if (!counts_correct)
        return model(batch.inputs, batch.documents, nn::Targets{batch.targets, batch.target_rows}, timing);
    }
    const nn::Variable logits = logits_of(model, batch);
    Loss::Metrics metrics;
    if (counts_correct) metrics["accuracy"] = count_correct(logits, batch.targets);
    return {nn::cross_entropy_sum(logits, batch.targets), std::move(metrics)};
  }

  template <class M>
  bool takes_packed(const nn::Handle<M>& /*model*/) const {
    return TakesDocuments<M>;
  }

  /// Whether evaluation also reports the share of targets that were the likeliest.
  bool accuracy = false;
  /// A model that TakesTargets gets this. The trainer sets it, since it reads a loss only after backward.
  nn::LossTiming timing = nn::LossTiming::kInForward;

 private:
  template <class M>
  static nn::Variable logits_of(const nn::Handle<M>& model, const Batch& batch) {
    if constexpr (TakesDocuments<M>) {
      return model(batch.inputs, batch.documents);
    } else {
      if (batch.documents.defined()) {
        throw Error("the batch is packed, but the model would mix its documents. Give its forward an nn::Documents");
      }
      return model(batch.inputs);
    }
  }
};

/// For regression. The model's result has the shape of the targets.
struct SquaredError {
  template <class M>
  Loss operator()(const nn::Handle<M>& model, const Batch& batch) const {
    return nn::squared_error_sum(model(batch.inputs), batch.targets);
  }
};

struct Dpo;  // fsdp/dpo.h defines it.

namespace detail {

/// An objective and the model that it calls, with their types erased.
struct BoundObjective {
  std::shared_ptr<nn::Module> model;
  std::function<Loss(const Batch&)> loss;
  std::function<int64_t(const Dataset&, int64_t sample)> count;
  bool takes_packed = false;
  /// Only Dpo has a score. The trainer then sets `reference`, to give each batch the starting model's.
  std::function<nn::Variable(const Batch&)> score{};
  std::function<nn::Variable(const Dataset&, const Samples&, const Batch&)> reference{};
};

template <class Objective>
concept NamesCount = std::is_member_function_pointer_v<decltype(&Objective::count)>;

template <class M, class Objective>
BoundObjective bind_objective(const nn::Handle<M>& model, Objective objective) {
  if constexpr (std::same_as<Objective, CrossEntropy>) objective.timing = nn::LossTiming::kInBackward;
  bool takes_packed = false;
  if constexpr (requires { objective.takes_packed(model); }) takes_packed = objective.takes_packed(model);
  std::function<nn::Variable(const Batch&)> score;
  if constexpr (std::same_as<Objective, Dpo>) {
    model->eval();
    score = [model](const Batch& batch) { return Objective::score(model, batch); };
  }
  return {model.shared(), [model, objective](const Batch& batch) { return Loss(objective(model, batch)); },
          [objective](const Dataset& data, int64_t sample) -> int64_t {
            if constexpr (requires { objective.count(data, sample); }) {
              return objective.count(data, sample);
            } else {
              static_assert(!NamesCount<Objective>,
                            "declare the objective's count as int64_t count(const fsdp::Dataset&, int64_t) const");
              return data.count_targets(sample);
            }
          },
          takes_packed, std::move(score)};
}

}  // namespace detail
}  // namespace fsdp
