#include "trainer/commands/image_model.h"

#include <algorithm>

#include "data/images/image_data.h"
#include "data/lower_case.h"
#include "runtime/check.h"
#include "runtime/format.h"
#include "runtime/hash.h"
#include "trainer/image_task.h"

namespace fsdp::trainer {
namespace {

void refuse_text_options(std::optional<int64_t> seq_len, std::optional<float> dropout = {}) {
  require(!seq_len, "--seq-len has no effect on images. Leave it out, or give --image-size");
  require(dropout.value_or(0) == 0, "a ResNet has no dropout. Leave out --dropout");
}

const std::string& only_folder(const std::vector<std::string>& paths, std::optional<data::DataFormat> format) {
  require(!format, "--format has no effect on images. Leave it out");
  require(paths.size() == 1, "an image model reads one folder, and both {} and {} are given. Merge them into one",
          paths.front(), paths.back());
  return paths.front();
}

/// For a model that starts afresh, and whose config does not say.
models::ImageInput input_for(const data::ImageSet& images, const models::ResNetOptions& model) {
  if (const auto shape = images.store ? images.store->shape() : std::nullopt)
    return models::ImageInput::whole(shape->channels, shape->height, shape->width);
  const int64_t side = model.small_images ? 32 : 224;
  return models::ImageInput::whole(3, side, side);
}

/// Returns the names in the order in which timm numbers class folders: without regard to case, and with each run of
/// digits compared as a number.
std::vector<std::string> in_timms_order(std::vector<std::string> names) {
  constexpr std::string_view kDigits = "0123456789";
  const auto sort_key = [&](const std::string& name) {
    const std::string lower = data::lower_case(name);
    std::vector<std::pair<size_t, std::string>> parts;  // A number comes with its length, which is compared first.
    for (std::string_view rest = lower; !rest.empty();) {
      const std::string_view text = rest.substr(0, rest.find_first_of(kDigits));
      rest.remove_prefix(text.size());
      std::string_view number = rest.substr(0, rest.find_first_not_of(kDigits));
      rest.remove_prefix(number.size());
      parts.emplace_back(0, text);
      if (number.empty()) break;
      number.remove_prefix(std::min(number.find_first_not_of('0'), number.size()));
      parts.emplace_back(number.size(), number);
    }
    return parts;
  };
  std::ranges::stable_sort(names, {}, sort_key);
  return names;
}

/// Returns the classes of a saved run in the order of its head, or none if it is not a run on images.
std::vector<std::string> classes_of(const RunState& saved) {
  const auto file = saved.files.find(models::kConfigFile);
  if (file == saved.files.end()) return {};
  return models::Config::parse(file->second, file->first).texts("label_names");
}

}  // namespace

ImageModel::ImageModel(models::ModelSource from)
    : DeclaredModel(std::move(from)), config_(models::ImageConfig::read(source.config)) {}

Tasks ImageModel::open_for_training(const TrainOptions& options, const Rank& rank, const RunState* saved) {
  refuse_text_options(options.step.seq_len, options.step.dropout);
  resumes_ = saved != nullptr;
  const bool first_version = resumes_ && saved->sampling == Sampling::kVersion1;
  data::ImageSet training =
      data::open_training_images(only_folder(options.data, options.format), rank.host(), rank.log(),
                                 first_version ? data::ImageTypes::kJpegAndPng : data::ImageTypes::kAll);
  if (first_version && !training.store->shape()) {
    warn_of_other_samples("it did not turn photographs upright as their EXIF says", rank.log());
  }
  if (rank.host().rank() == 0) data_identity_ = training.identity();
  // A head without names keeps the order that its run began with. If the classes differ, the data's identity does too.
  if (config_.class_names.empty() && !source.weights.empty() && config_.classes == std::ssize(training.classes)) {
    const std::vector<std::string> earlier = saved != nullptr ? classes_of(*saved) : std::vector<std::string>();
    config_.class_names = earlier.size() == training.classes.size() ? earlier : in_timms_order(training.classes);
  }
  std::optional<data::ImageSet> validation;
  if (!options.val_data.empty()) {
    validation = data::open_evaluation_images(only_folder(options.val_data, options.format), rank.host(), rank.log());
  } else if (options.val_fraction > 0) {
    std::tie(training, validation) =
        training.hold_out(options.val_fraction, first_version ? std::nullopt : std::optional(options.step.seed));
  } else {
    validation = data::open_test_images(options.data.front(), rank.host());
  }

  Tasks tasks{train_on(std::move(training), options.step, rank)};
  if (!validation) return tasks;
  match_classes(*validation);
  tasks.validation =
      std::make_unique<ImageTask>(model_, std::move(*validation), *config_.input, data::Augmentation(), rank.threads());
  return tasks;
}

std::unique_ptr<PlannableTask> ImageModel::train_on(data::ImageSet images, const StepOptions& options,
                                                    const Rank& rank) {
  refuse_text_options(options.seq_len, options.dropout);
  require(images.classes.size() > 1,
          "{} has just one class, {}, so there is nothing to tell apart. Give the folder that has two or more",
          images.name, quote(images.classes.front()));
  const bool same_count = config_.classes == std::ssize(images.classes);
  const bool keeps_head = same_count && (config_.class_names.empty() || !images.relabel(config_.class_names));
  std::set<std::string> left_out;
  if (!keeps_head) left_out.insert(models::ResNet::kHead.begin(), models::ResNet::kHead.end());
  if (!keeps_head && !source.weights.empty() && !resumes_) {
    rank.log().info(fmt::format("the data's {} classes are not the model's {}, so it gets a new head",
                                images.classes.size(), config_.classes));
  }
  adopt_classes(images);
  declare(images, options.images, left_out);

  const data::Augmentation augmentation{.crop = options.images.random_crop,
                                        .flip = options.images.random_flip,
                                        .key = derive_key(options.seed, "augmentation")};
  return std::make_unique<ImageTask>(model_, std::move(images), *config_.input, augmentation, rank.threads());
}

std::unique_ptr<Task> ImageModel::open_for_evaluation(const EvalOptions& options, const Rank& rank) {
  refuse_text_options(options.seq_len);
  data::ImageSet images =
      data::open_evaluation_images(only_folder(options.data, options.format), rank.host(), rank.log());
  source.weights.empty() ? adopt_classes(images) : match_classes(images);
  declare(images, options.images, {});
  return std::make_unique<ImageTask>(model_, std::move(images), *config_.input, data::Augmentation(), rank.threads());
}

std::unique_ptr<PlannableTask> ImageModel::open_blank(const StepOptions& options, int64_t samples) {
  refuse_text_options(options.seq_len, options.dropout);
  declare({}, options.images, {});
  return std::make_unique<BlankImageTask>(model_, *config_.input, samples);
}

void ImageModel::adopt_classes(const data::ImageSet& images) {
  config_.classes = std::ssize(images.classes);
  config_.class_names = images.classes;
}

void ImageModel::match_classes(data::ImageSet& images) const {
  if (config_.class_names.empty()) {
    require(config_.classes == std::ssize(images.classes),
            "{} has {} classes, but the model has {}. Train it on this data first, which gives it a new head, or "
            "list its classes as label_names in a copy of {}",
            images.name, images.classes.size(), config_.classes, source.config.origin());
  }
  const std::vector<std::string> names =
      config_.class_names.empty() ? in_timms_order(images.classes) : config_.class_names;
  if (const std::optional<std::string> unknown = images.relabel(names)) {
    fail("{} has the class {}, which is not among the {} that the model is trained on, such as {}. Rename or remove it",
         images.name, quote(*unknown), config_.classes, quote(names.front()));
  }
}

void ImageModel::declare(const data::ImageSet& images, const ImageOptions& options,
                         const std::set<std::string>& left_out) {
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
  open_weights({.left_out = left_out});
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
