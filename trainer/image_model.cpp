#include "trainer/image_model.h"

#include <algorithm>

#include "data/images/image_data.h"
#include "data/images/image_datasets.h"
#include "data/lower_case.h"
#include "fsdp/core/format.h"
#include "runtime/check.h"

namespace fsdp::trainer {
namespace {

const Path& only_folder(const std::vector<Path>& paths) {
  require(!paths.empty(), "no data is given. Name a folder of images");
  require(paths.size() == 1, "an image model reads one folder, and both {} and {} are given. Merge them into one",
          paths.front().string(), paths.back().string());
  return paths.front();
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

ImageModel::ImageModel(models::ModelSource from, Inputs inputs)
    : inputs_(std::move(inputs)), config_(models::ImageConfig::read(from.config)) {
  name = inputs_.model;
  source = std::move(from);
  require(!inputs_.seq_len, "--seq-len has no effect on images. Leave it out, or give --image-size");
  require(inputs_.dropout.value_or(0) == 0, "a ResNet has no dropout. Leave out --dropout");
  require(!inputs_.format && inputs_.columns.empty() && inputs_.chat_template.empty(),
          "--format, --columns and --chat-template have no effect on images. Leave them out");
}

Task ImageModel::open_for_training(const JobState& job, const TrainOptions& options, const RunState* saved) {
  resumes_ = saved != nullptr;
  const bool first_version = resumes_ && saved->sampling == Sampling::kVersion1;
  data::ImageSet training =
      data::open_training_images(only_folder(inputs_.data), job.host(), job.log(),
                                 first_version ? data::ImageTypes::kJpegAndPng : data::ImageTypes::kAll);
  if (first_version && !training.store->shape()) {
    warn_of_other_samples("it did not turn photographs upright as their EXIF says", job.log());
  }
  if (job.topology().rank == 0) data_identity_ = training.identity();
  // A head without names keeps the order that its run began with. If the classes differ, the data's identity does too.
  if (config_.class_names.empty() && source.is_pretrained() && config_.classes == std::ssize(training.classes)) {
    const std::vector<std::string> earlier = saved != nullptr ? classes_of(*saved) : std::vector<std::string>();
    config_.class_names = earlier.size() == training.classes.size() ? earlier : in_timms_order(training.classes);
  }
  std::optional<data::ImageSet> validation;
  if (!inputs_.val_data.empty()) {
    validation = data::open_evaluation_images(only_folder(inputs_.val_data), job.host(), job.log());
  } else if (inputs_.val_fraction > 0) {
    std::tie(training, validation) =
        training.hold_out(inputs_.val_fraction, first_version ? std::nullopt : std::optional(options.seed));
  } else {
    validation = data::open_test_images(inputs_.data.front(), job.host(), job.log());
  }

  Task task = train_on(job, std::move(training), options.seed);
  if (validation) {
    match_classes(*validation);
    task.validation = to_score(job, std::move(*validation));
  }
  return task;
}

Task ImageModel::train_on(const JobState& job, data::ImageSet images, uint64_t seed) {
  require(images.classes.size() > 1,
          "{} has just one class, {}, so there is nothing to tell apart. Give the folder that has two or more",
          images.name, quote(images.classes.front()));
  const bool same_count = config_.classes == std::ssize(images.classes);
  const bool keeps_head = same_count && (config_.class_names.empty() || !images.relabel(config_.class_names));
  std::set<std::string> left_out;
  if (!keeps_head) left_out.insert(models::ResNet::kHead.begin(), models::ResNet::kHead.end());
  if (!keeps_head && source.is_pretrained() && !resumes_) {
    job.log().info(fmt::format("the data's {} classes are not the model's {}, so it gets a new head",
                               images.classes.size(), config_.classes));
  }
  adopt_classes(images);
  Task task = declare(images, left_out);
  task.training = std::make_shared<data::ImageDataset>(std::move(images), config_.input.value(),
                                                       data::make_augmentation(inputs_.images, seed), job.threads());
  return task;
}

Task ImageModel::open_for_evaluation(const JobState& job) {
  data::ImageSet images = data::open_evaluation_images(only_folder(inputs_.data), job.host(), job.log());
  source.weights.empty() ? adopt_classes(images) : match_classes(images);
  Task task = declare(images);
  task.training = to_score(job, std::move(images));
  return task;
}

Task ImageModel::open_for_plan(const JobState& job, const TrainOptions& options) {
  if (!inputs_.data.empty()) return open_for_training(job, options, nullptr);
  Task task = declare({});
  task.training = std::make_shared<data::BlankImages>(kBlankSamples, config_.input.value());
  return task;
}

std::shared_ptr<const Dataset> ImageModel::to_score(const JobState& job, data::ImageSet images) const {
  return std::make_shared<data::ImageDataset>(std::move(images), config_.input.value(), data::Augmentation(),
                                              job.threads());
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

Task ImageModel::declare(const data::ImageSet& images, const std::set<std::string>& left_out) {
  models::ResNetOptions shape = models::find_resnet(config_.architecture).value();
  if (!config_.input) {
    config_.input =
        source.is_pretrained() ? models::ImageInput() : data::usual_input(images, shape.small_images ? 32 : 224);
  }
  models::ImageInput& input = *config_.input;
  if (inputs_.images.size) input.height = input.width = *inputs_.images.size;
  require(std::max(input.height, input.width) <= models::kMaxInputSide,
          "{} has images of {}×{}, past the limit of {} on a side for a model's input. Give --image-size", images.name,
          input.width, input.height, models::kMaxInputSide);
  shape.channels = input.channels;
  shape.classes = config_.classes;
  model_ = nn::make<models::ResNet>(shape);
  check_weights(model_, {.left_out = left_out});

  Task task = Task::of(model_, CrossEntropy{.accuracy = true}, [shape] { return nn::make<models::ResNet>(shape); });
  if (std::max(input.height, input.width) <= model_->stride()) {
    task.lone_sample_error = fmt::format(
        "each step would have a forward pass with one image on all ranks together, and at {}×{} that leaves batch "
        "norm one value per channel. Change --global-batch or --micro-batch, or give an --image-size above {}",
        input.width, input.height, model_->stride());
  }
  return task;
}

RunState ImageModel::describe(const Task& /*task*/) const {
  const models::ImageInput& input = config_.input.value();
  return {.fixed = {{"data", data_identity_},
                    {"val-fraction", fmt::format("{}", inputs_.val_fraction)},
                    {"image-size", fmt::format("{}x{}", input.width, input.height)}},
          .free = {{"random-crop", fmt::format("{}", inputs_.images.random_crop)},
                   {"random-flip", fmt::format("{}", inputs_.images.random_flip)}},
          .files = {{models::kConfigFile, config_.exported(source.config)}}};
}

}  // namespace fsdp::trainer
