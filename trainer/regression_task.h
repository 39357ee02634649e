#pragma once

#include "fsdp/models/mlp.h"
#include "trainer/task.h"

namespace fsdp::trainer {

/// Squared error between random normal inputs and targets.
class RandomRegressionTask final : public PlannableTask {
 public:
  /// Inputs are cast to `dtype`.
  RandomRegressionTask(nn::Handle<models::Mlp> model, const models::MlpOptions& shape, DType dtype, int64_t samples,
                       uint64_t seed);

  models::Stack& model() const override { return *model_; }
  StandIns stand_ins() const override;
  int64_t samples() const override { return std::ssize(targets_) / shape_.outputs; }
  int64_t targets(int64_t /*sample*/) const override { return shape_.outputs; }
  int64_t length() const override { return 1; }
  nn::Variable loss(nn::Context& context, const data::Batch& batch) const override;

 private:
  nn::Handle<models::Mlp> model_;
  models::MlpOptions shape_;
  DType dtype_;
  std::vector<float> inputs_, targets_;
};

}  // namespace fsdp::trainer
