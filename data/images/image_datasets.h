// Datasets for classifying images. Inputs are fp32 [samples, height, width, channels], and targets are int32 labels.
#pragma once

#include "data/images/image_loader.h"
#include "fsdp/data.h"

namespace fsdp::data {

/// By itself it has sizes but no pixels, and so serves a plan that was given no data.
class BlankImages : public Dataset {
 public:
  BlankImages(int64_t samples, models::ImageInput input) : samples_(samples), input_(std::move(input)) {}

  int64_t size() const final { return samples_; }
  Batch load(nn::Context& context, const Samples& samples) const override {
    return stand_in(context, samples.size(), 1);
  }
  int64_t usual_micro_batch() const final;
  Batch stand_in(nn::Context& context, int64_t rows, int64_t length) const final;
  std::string target_noun() const final { return "images"; }

 protected:
  const models::ImageInput& input() const { return input_; }
  Shape shape_of(int64_t rows) const { return {rows, input_.height, input_.width, input_.channels}; }

 private:
  int64_t samples_;
  models::ImageInput input_;
};

class ImageDataset final : public BlankImages {
 public:
  /// `threads` decode the images.
  ImageDataset(ImageSet images, const models::ImageInput& input, const Augmentation& augmentation, int threads)
      : BlankImages(std::ssize(images.entries), input), loader_(std::move(images), input, augmentation, threads) {}

  Batch load(nn::Context& context, const Samples& samples) const override;
  void prefetch(const Samples& samples) const override { loader_.start(samples); }
  std::string describe() const override;
  std::string fingerprint() const override;

 private:
  mutable ImageLoader loader_;
};

/// Returns the input for a model that starts afresh: an IDX file's own shape, or else a square of `side`.
models::ImageInput usual_input(const ImageSet& images, int64_t side);

Augmentation make_augmentation(const ImageOptions& options, uint64_t seed);

}  // namespace fsdp::data
