#pragma once

#include "fsdp/objective.h"

namespace fsdp::trainer {

/// A model, its objective and its data: all that the training loop and the planner know of a run.
struct Task {
  /// `make_twin` returns a model like `model`, which the planner shards in a dry run.
  template <class M, class Objective, class MakeTwin>
  static Task of(const nn::Handle<M>& model, const Objective& objective, const MakeTwin& make_twin) {
    return {detail::bind_objective(model, objective), [=] { return detail::bind_objective(make_twin(), objective); }};
  }

  nn::Module& model() const { return *objective.model; }
  /// Whether a sample's result depends on the others in its forward pass, over all ranks, as with batch norm.
  bool mixes_samples() const;
  /// Throws if the last forward pass of a step would have too few samples, on all ranks together, to train on.
  void check_last_pass(int64_t global_batch, int ranks, int64_t micro_batch) const;
  /// The micro-batch for validation is lower than training's if its samples are longer, so that they never make
  /// training's own shrink.
  int64_t micro_batch_to_validate(const Dataset& data, int64_t micro_batch) const;

  detail::BoundObjective objective;
  std::function<detail::BoundObjective()> declare_twin;
  std::shared_ptr<const Dataset> training, validation;  // The second may be null.
  std::string lone_sample_error;                        // It is empty if the model can train on one sample.

  /// What a config says of weights that the task has no files for.
  struct MissingWeights {
    bool random;  // Otherwise they are still on the Hub.
    std::optional<DType> dtype;
  };
  std::optional<MissingWeights> missing_weights;
};

int64_t count_parameters(const nn::Module& model);

}  // namespace fsdp::trainer
