// Where an objective that compares the model with its starting point, as DPO does, gets the scores of that.
#pragma once

#include <map>

#include "trainer/task.h"

namespace fsdp::trainer {

/// Returns whether the task needs its reference's scores stored, since switching adapters off would not give them. The
/// model is not sharded yet.
bool stores_references(const Task& task);

/// Has each batch scored by the model without its adapters, if the objective needs a reference.
void refer_to_base(detail::BoundObjective& objective);
/// Gives a dry run's batches the shapes of stored scores.
void refer_to_stand_ins(detail::BoundObjective& objective);

/// The starting model's scores of all of a task's data. Every rank has them all, at 8 bytes for each pair.
class StoredReferences {
 public:
  /// A checkpoint keeps the scores as bytes, under a hash of the samples that they are for.
  using Saved = std::map<std::string, std::string>;

  /// Takes those of the `saved` scores that are for this data, and serves the task's objective for as long as it lives.
  StoredReferences(Task& task, const Saved& saved);
  StoredReferences(const StoredReferences&) = delete;
  StoredReferences& operator=(const StoredReferences&) = delete;

  bool complete() const;
  /// Scores the data that has no scores yet. The model must be sharded, with its starting weights. Collective.
  void compute(nn::JobContext& context, int64_t micro_batch);
  Saved to_save() const;

 private:
  struct Table {
    const Dataset* data;
    std::string key;
    std::vector<float> scores;  // It is empty until they are known.
  };

  nn::Variable look_up(const Dataset& data, const Samples& samples, const Batch& batch) const;

  const Task& task_;
  std::vector<Table> tables_;
};

}  // namespace fsdp::trainer
