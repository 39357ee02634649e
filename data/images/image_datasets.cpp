#include "data/images/image_datasets.h"

#include <algorithm>

#include "data/images/image_data.h"
#include "nn/autograd.h"
#include "runtime/check.h"
#include "runtime/hash.h"
#include "sharding/job_state.h"

namespace fsdp::data {

int64_t BlankImages::usual_micro_batch() const {
  constexpr int64_t kPixels = 32 * 224 * 224;
  constexpr int64_t kMost = 256;
  return std::clamp<int64_t>(kPixels / (input_.height * input_.width), 2, kMost);
}

Batch BlankImages::stand_in(nn::Context& context, int64_t rows, int64_t /*length*/) const {
  const nn::Variable labels(context, std::vector<int32_t>(rows), {rows});
  return {make_variable(context, Tensor::empty(context.device(), shape_of(rows), DType::kFloat32)), labels};
}

Batch ImageDataset::load(nn::Context& context, const Samples& samples) const {
  std::vector<float> pixels;
  try {
    pixels = loader_.take(samples);
  } catch (const Error& error) {
    throw BadData(error.what());
  }
  std::vector<int32_t> classes(samples.size());
  std::ranges::transform(samples.indices, classes.begin(),
                         [&](int64_t sample) { return loader_.images().entries[sample].label; });
  const nn::Variable labels(context, classes, {samples.size()});
  return {{context, pixels, shape_of(samples.size())}, labels};
}

std::string ImageDataset::describe() const {
  return fmt::format("{} images in {} classes, as {}×{} {}", size(), loader_.images().classes.size(), input().width,
                     input().height, input().channels == 1 ? "grey" : "RGB");
}

std::string ImageDataset::fingerprint() const {
  return fmt::format("{}, as {}x{}", loader_.images().identity(), input().width, input().height);
}

models::ImageInput usual_input(const ImageSet& images, int64_t side) {
  if (const auto shape = images.store ? images.store->shape() : std::nullopt) {
    return models::ImageInput::whole(shape->channels, shape->height, shape->width);
  }
  return models::ImageInput::whole(3, side, side);
}

Augmentation make_augmentation(const ImageOptions& options, uint64_t seed) {
  return {.crop = options.random_crop, .flip = options.random_flip, .key = derive_key(seed, "augmentation")};
}

Images open_images(Job& job, const Path& folder, const ImageOptions& options, uint64_t seed) {
  constexpr int64_t kUsualSide = 224;
  const JobState& state = JobAccess::state(job);
  ImageSet images = open_training_images(folder, state.host(), state.log());
  models::ImageInput input = usual_input(images, kUsualSide);
  if (options.size) input.height = input.width = *options.size;
  require(std::min(input.height, input.width) >= 1 && std::max(input.height, input.width) <= models::kMaxInputSide,
          "images of {}×{} were asked for. Give a size from 1 to {}", input.width, input.height, models::kMaxInputSide);
  std::vector<std::string> classes = images.classes;
  return {std::make_unique<ImageDataset>(std::move(images), input, make_augmentation(options, seed), state.threads()),
          std::move(classes)};
}

}  // namespace fsdp::data
