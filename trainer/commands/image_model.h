#pragma once

#include "data/images/image_set.h"
#include "fsdp/models/resnet.h"
#include "trainer/commands/declared_model.h"

namespace fsdp::trainer {

/// A classifier of images. What its config leaves open comes from the data.
class ImageModel final : public DeclaredModel {
 public:
  explicit ImageModel(models::ModelSource from);

  Tasks open_for_training(const TrainOptions& options, const Rank& rank, const RunState* saved) override;
  std::unique_ptr<Task> open_for_evaluation(const EvalOptions& options, const Rank& rank) override;
  std::unique_ptr<PlannableTask> open_blank(const StepOptions& options, int64_t samples) override;
  models::Stack& stack() const override { return *model_; }
  RunState describe(const TrainOptions& options, const Task& training) const override;

  /// Declares the model for these images, with a new head unless it has their classes.
  std::unique_ptr<PlannableTask> train_on(data::ImageSet images, const StepOptions& options, const Rank& rank);

 private:
  /// Takes the classes of `images` in place of the config's.
  void adopt_classes(const data::ImageSet& images);
  /// Gives `images` the model's labels, or throws.
  void match_classes(data::ImageSet& images) const;
  void declare(const data::ImageSet& images, const ImageOptions& options, const std::set<std::string>& left_out);

  models::ImageConfig config_;
  nn::Handle<models::ResNet> model_;
  std::string data_identity_;
  bool resumes_ = false;
};

}  // namespace fsdp::trainer
