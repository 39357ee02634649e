#pragma once

#include "data/images/image_set.h"
#include "trainer/declared_model.h"

namespace fsdp::trainer {

/// A classifier of images. What its config leaves open comes from the data.
class ImageModel final : public DeclaredModel {
 public:
  ImageModel(models::ModelSource from, Inputs inputs);

  Task open_for_training(const JobState& job, const TrainOptions& options, const RunState* saved) override;
  Task open_for_evaluation(const JobState& job) override;
  Task open_for_plan(const JobState& job, const TrainOptions& options) override;
  nn::Module& model() const override { return *model_; }
  RunState describe(const Task& task) const override;

  /// Declares the model for these images, with a new head unless it has their classes.
  Task train_on(const JobState& job, data::ImageSet images, uint64_t seed);

 private:
  /// Takes the classes of `images` in place of the config's.
  void adopt_classes(const data::ImageSet& images);
  /// Gives `images` the model's labels, or throws.
  void match_classes(data::ImageSet& images) const;
  /// Makes the model, and returns its task, which has no data yet.
  Task declare(const data::ImageSet& images, const std::set<std::string>& left_out = {});
  std::shared_ptr<const Dataset> to_score(const JobState& job, data::ImageSet images) const;

  Inputs inputs_;
  models::ImageConfig config_;
  nn::Handle<models::ResNet> model_;
  std::string data_identity_;
  bool resumes_ = false;
};

}  // namespace fsdp::trainer
