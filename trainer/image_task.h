#pragma once

#include "data/images/image_loader.h"
#include "fsdp/models/resnet.h"
#include "trainer/task.h"

namespace fsdp::trainer {

/// Cross-entropy between a classifier's logits and each image's class.
class ClassifierTask : public PlannableTask {
 public:
  models::Stack& model() const final { return *model_; }
  StandIns stand_ins() const final;
  int64_t targets(int64_t /*sample*/) const final { return 1; }
  int64_t length() const final { return 1; }
  nn::Variable loss(nn::Context& context, const data::Batch& batch) const final;
  Score score(nn::Context& context, const data::Batch& batch) const final;

  std::string_view target_noun() const final { return "images"; }
  int64_t usual_micro_batch() const final;
  bool mixes_samples() const final { return true; }
  void check_training_round(int64_t samples) const final;

 protected:
  ClassifierTask(nn::Handle<models::ResNet> model, const models::ImageInput& input)
      : model_(std::move(model)), input_(input) {}

  const models::ImageInput& input() const { return input_; }
  virtual nn::Variable pixels(nn::Context& context, const data::Batch& batch, const Shape& shape) const = 0;
  virtual std::vector<int32_t> labels(const data::Batch& batch) const = 0;

 private:
  nn::Variable logits(nn::Context& context, const data::Batch& batch) const;

  nn::Handle<models::ResNet> model_;
  models::ImageInput input_;
};

class ImageTask final : public ClassifierTask {
 public:
  /// The images' labels are the model's. `threads` decode them.
  ImageTask(nn::Handle<models::ResNet> model, data::ImageSet images, const models::ImageInput& input,
            const data::Augmentation& augmentation, int threads)
      : ClassifierTask(std::move(model), input), loader_(std::move(images), input, augmentation, threads) {}

  int64_t samples() const override { return std::ssize(loader_.images().entries); }
  void expect(const data::Batch& batch) const override { loader_.start(batch); }
  bool may_meet_bad_data() const override { return true; }
  void fetch(const data::Batch& batch) const override;
  std::string describe_samples() const override;

 private:
  nn::Variable pixels(nn::Context& context, const data::Batch& batch, const Shape& shape) const override;
  std::vector<int32_t> labels(const data::Batch& batch) const override;

  mutable data::ImageLoader loader_;
};

/// Its pixels are never written, so it is for a dry run alone.
class BlankImageTask final : public ClassifierTask {
 public:
  BlankImageTask(nn::Handle<models::ResNet> model, const models::ImageInput& input, int64_t samples)
      : ClassifierTask(std::move(model), input), samples_(samples) {}

  int64_t samples() const override { return samples_; }

 private:
  nn::Variable pixels(nn::Context& context, const data::Batch& batch, const Shape& shape) const override;
  std::vector<int32_t> labels(const data::Batch& batch) const override { return std::vector<int32_t>(batch.size()); }

  int64_t samples_;
};

}  // namespace fsdp::trainer
