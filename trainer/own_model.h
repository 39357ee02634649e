#pragma once

#include "trainer/declared_model.h"

namespace fsdp::trainer {

/// A model, an objective and datasets that a program has brought.
class OwnModel final : public DeclaredModel {
 public:
  OwnModel(const std::function<detail::BoundObjective()>& declare, Datasets data);

  Task open_for_training(const JobState& job, const TrainOptions& options, const RunState* saved) override;
  Task open_for_evaluation(const JobState& /*job*/) override { return task_; }
  Task open_for_plan(const JobState& /*job*/, const TrainOptions& /*options*/) override { return task_; }

  nn::Module& model() const override { return task_.model(); }
  StartingWeights starting_weights() const override;
  RunState describe(const Task& task) const override;
  void compare_sample(JobState& job, int64_t sample) override;

 private:
  Task task_;
  std::optional<uint64_t> pretrained_;  // A hash of the files that the weights come from, unless they are random.
  std::optional<std::string> sample_;   // What compare_sample() has loaded, unless that differs from call to call.
};

}  // namespace fsdp::trainer
