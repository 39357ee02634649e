#include "trainer/commands/image_model.h"

#include <algorithm>

#include "runtime/check.h"
#include "runtime/format.h"
#include "runtime/hash.h"
#include "trainer/images/image_data.h"
#include "trainer/images/image_task.h"

namespace fsdp::trainer {
namespace {

void refuse_text_options(std::optional<int64_t> seq_len, std::optional<float> dropout = {}) {
  require(!seq_len, "--seq-len has no effect on images. Leave it out, or give --image-size");
  require(dropout.value_or(0) == 0, "a ResNet has no dropout. Leave out --dropout");
}

/// For a model that starts afresh, and whose config does not say.
models::ImageInput input_for(const ImageSet& images, const models::ResNetOptions& model) {
  if (const auto shape = images.store ? images.store->shape() : std::nullopt)
    return models::ImageInput::whole(shape->channels, shape->height, shape->width);
  const int64_t side = model.small_images ? 32 : 224;
  return models::ImageInput::whole(3, side, side);
}

}  // namespace

ImageModel::ImageModel(models::ModelSource from)
    : DeclaredModel(std::move(from)), config_(models::ImageConfig::read(source.config)) {}

Tasks ImageModel::open_for_training(const TrainOptions& options, const Rank& rank, const RunState* saved) {
  refuse_text_options(options.step.seq_len, options.step.dropout);
  resumes_ = saved != nullptr;
  ImageSet training = open_training_images(options.data, rank.host(), rank.log());
  if (rank.host().rank() == 0) data_identity_ = training.identity();
  std::optional<ImageSet> validation;
  if (!options.val_data.empty()) {
    validation = open_evaluation_images(options.val_data, rank.host(), rank.log());
  } else if (options.val_fraction > 0) {
    std::tie(training, validation) = training.hold_out(options.val_fraction);
  } else {
    validation = open_test_images(options.data, rank.host());
  }

  Tasks tasks{train_on(std::move(training), options.step, rank)};
  if (!validation) return tasks;
  match_classes(*validation);
  tasks.validation =
      std::make_unique<ImageTask>(model_, std::move(*validation), *config_.input, Augmentation(), rank.threads());
  return tasks;
}

std::unique_ptr<PlannableTask> ImageModel::train_on(ImageSet images, const StepOptions& options, const Rank& rank) {
  refuse_text_options(options.seq_len, options.dropout);
  require(images.classes.size() > 1,
          "{} has just one class, {}, so there is nothing to tell apart. Give the folder that has two or more",
          images.name, quote(images.classes.front()));
  const bool same_count = config_.classes == std::ssize(images.classes);
  const bool keeps_head = same_count && (config_.class_names.empty() || !images.relabel(config_.class_names));
  WeightFiles::Names left_out;
  if (!keeps_head) left_out.insert(models::ResNet::kHead.begin(), models::ResNet::kHead.end());
  if (!keeps_head && !source.weights.empty() && !resumes_) {
    rank.log().info(fmt::format("the data's {} classes are not the model's {}, so it gets a new head",
                                images.classes.size(), config_.classes));
  }
  adopt_classes(images);
  declare(images, options.images, left_out);

  const Augmentation augmentation{.crop = options.images.random_crop,
                                  .flip = options.images.random_flip,
                                  .key = derive_key(options.seed, "augmentation")};
  return std::make_unique<ImageTask>(model_, std::move(images), *config_.input, augmentation, rank.threads());
}

std::unique_ptr<Task> ImageModel::open_for_evaluation(const EvalOptions& options, const Rank& rank) {
  refuse_text_options(options.seq_len);
  ImageSet images = open_evaluation_images(options.data, rank.host(), rank.log());
  source.weights.empty() ? adopt_classes(images) : match_classes(images);
  declare(images, options.images, {});
  return std::make_unique<ImageTask>(model_, std::move(images), *config_.input, Augmentation(), rank.threads());
}

std::unique_ptr<PlannableTask> ImageModel::open_blank(const StepOptions& options, int64_t samples) {
  refuse_text_options(options.seq_len, options.dropout);
  declare({}, options.images, {});
  return std::make_unique<BlankImageTask>(model_, *config_.input, samples);
}

void ImageModel::adopt_classes(const ImageSet& images) {
  config_.classes = std::ssize(images.classes);
  config_.class_names = images.classes;
}

void ImageModel::match_classes(ImageSet& images) const {
  if (config_.class_names.empty()) {
    return require(
        config_.classes == std::ssize(images.classes),
        "{} has {} classes, but the model has {}. Train it on this data first, which gives it a new head, or "
        "list its classes as label_names in a copy of {}",
        images.name, images.classes.size(), config_.classes, source.config.origin());
  }
  if (const std::optional<std::string> unknown = images.relabel(config_.class_names)) {
    fail("{} has the class {}, which is not among the {} that the model is trained on, such as {}. Rename or remove it",
         images.name, quote(*unknown), config_.classes, quote(config_.class_names.front()));
  }
}

void ImageModel::declare(const ImageSet& images, const ImageOptions& options, const WeightFiles::Names& left_out) {
  models::ResNetOptions shape = *models::find_resnet(config_.architecture);
  if (!config_.input) config_.input = source.weights.empty() ? input_for(images, shape) : models::ImageInput();
  models::ImageInput& input = *config_.input;
  if (options.size) input.height = input.width = *options.size;
  require(std::max(input.height, input.width) <= models::kMaxInputSide,
          "{} has images of {}×{}, past the limit of {} on a side for a model's input. Give --image-size", images.name,
          input.width, input.height, models::kMaxInputSide);
  shape.channels = input.channels;
  shape.classes = config_.classes;
  model_ = nn::make<models::ResNet>(shape);
  weights = source.open_weights(*model_, {}, left_out);
}

RunState ImageModel::describe(const TrainOptions& options, const Task& /*training*/) const {
  const ImageOptions& images = options.step.images;
  return {.fixed = {{"data", data_identity_},
                    {"image-size", fmt::format("{}x{}", config_.input->width, config_.input->height)}},
          .free = {{"random-crop", fmt::format("{}", images.random_crop)},
                   {"random-flip", fmt::format("{}", images.random_flip)}},
          .files = {{models::kConfigFile, config_.exported(source.config)}}};
}

}  // namespace fsdp::trainer
