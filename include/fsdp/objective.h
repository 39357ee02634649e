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
// A batch may have no rows, and the objective must call the model on it all the same. Its result is then ignored.
#pragma once

#include <functional>
#include <map>
#include <string>

#include "fsdp/data.h"
#include "fsdp/nn/functional.h"
#include "fsdp/nn/module.h"

namespace fsdp {

struct Loss {
  using Metrics = std::map<std::string, nn::Variable>;

  Loss(nn::Variable loss_sum, Metrics metric_sums = {})  // NOLINT(google-explicit-constructor)
      : sum(std::move(loss_sum)), metrics(std::move(metric_sums)) {}

  /// A scalar: the sum of the batch's losses.
  nn::Variable sum{};
  /// More scalars, which are summed over a step and divided by its count as the loss is. They get no gradient. Every
  /// batch of a step must have the same names.
  Metrics metrics{};
};

/// Returns a scalar with the number of rows of `logits` whose largest entry is at their target. It waits for the
/// device.
nn::Variable count_correct(const nn::Variable& logits, const nn::Variable& targets);

/// For next-token prediction and for classification. The model returns logits, and the targets are int32.
struct CrossEntropy {
  template <class M>
  Loss operator()(const nn::Handle<M>& model, const Batch& batch) const {
    const nn::Variable logits = model(batch.inputs);
    Loss::Metrics metrics;
    if (accuracy && !model->training()) metrics["accuracy"] = count_correct(logits, batch.targets);
    return {nn::cross_entropy_sum(logits, batch.targets), std::move(metrics)};
  }

  /// Whether evaluation also reports the share of targets that were the likeliest.
  bool accuracy = false;
};

/// For regression. The model's result has the shape of the targets.
struct SquaredError {
  template <class M>
  Loss operator()(const nn::Handle<M>& model, const Batch& batch) const {
    return nn::squared_error_sum(model(batch.inputs), batch.targets);
  }
};

namespace detail {

/// An objective and the model that it calls, with their types erased.
struct BoundObjective {
  std::shared_ptr<nn::Module> model;
  std::function<Loss(const Batch&)> loss;
  std::function<int64_t(const Dataset&, int64_t sample)> count;
};

template <class Objective>
concept NamesCount = std::is_member_function_pointer_v<decltype(&Objective::count)>;

template <class M, class Objective>
BoundObjective bind_objective(const nn::Handle<M>& model, const Objective& objective) {
  return {model.shared(), [model, objective](const Batch& batch) { return Loss(objective(model, batch)); },
          [objective](const Dataset& data, int64_t sample) -> int64_t {
            if constexpr (requires { objective.count(data, sample); }) {
              return objective.count(data, sample);
            } else {
              static_assert(!NamesCount<Objective>,
                            "declare the objective's count as int64_t count(const fsdp::Dataset&, int64_t) const");
              return data.count_targets(sample);
            }
          }};
}

}  // namespace detail
}  // namespace fsdp
