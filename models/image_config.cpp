// Reads and writes the config.json that timm has for an image classifier.
#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>

#include "fsdp/models/resnet.h"
#include "models/check.h"

namespace fsdp::models {
namespace {

constexpr const char* kInputSection = "pretrained_cfg";

ImageInput read_shape(const Config& config) {
  if (!config.has("input_size")) return {};
  const std::vector<double> size = config.numbers("input_size");
  const auto is_side = [](double side) { return side >= 1 && side <= kMaxInputSide && side == std::floor(side); };
  if (size.size() != 3 || (size[0] != 1 && size[0] != 3) || !is_side(size[1]) || !is_side(size[2])) {
    config.refuse("input_size", fmt::format("1 or 3 channels, a height and a width, each at most {}", kMaxInputSide));
  }
  return ImageInput::whole(std::lround(size[0]), std::lround(size[1]), std::lround(size[2]));
}

void read_per_channel(const Config& config, const char* key, double least, std::vector<double>& values) {
  if (!config.has(key)) return;
  const std::vector<double> given = config.numbers(key);
  if ((given.size() != 1 && given.size() != values.size()) || std::ranges::min(given) < least ||
      std::ranges::max(given) > 1) {
    config.refuse(key, fmt::format("a list of {} number(s) from {} to 1", values.size(), least));
  }
  for (size_t i = 0; i < values.size(); ++i) values[i] = given[i % given.size()];
}

ImageInput read_input(const Config& config) {
  ImageInput input = read_shape(config);
  input.crop_fraction = config.positive("crop_pct", ImageInput().crop_fraction);
  if (input.crop_fraction < 0.1 || input.crop_fraction > 1) config.refuse("crop_pct", "from 0.1 to 1");
  if (config.text("crop_mode", "center") != "center") config.refuse_other_than("crop_mode", "center");
  const std::string interpolation = config.text("interpolation", "bicubic");
  input.bicubic = interpolation == "bicubic";
  if (!input.bicubic && interpolation != "bilinear") config.refuse_other_than("interpolation", "bicubic or bilinear");
  read_per_channel(config, "mean", 0, input.mean);
  read_per_channel(config, "std", 1e-6, input.deviation);
  return input;
}

}  // namespace

ImageInput ImageInput::whole(int64_t channels, int64_t height, int64_t width) {
  ImageInput input{.channels = channels, .height = height, .width = width, .crop_fraction = 1};
  if (channels == 1) {
    // Assigning a braced list here draws a false warning from GCC 14.
    input.mean.assign(1, 0.449);
    input.deviation.assign(1, 0.226);
  }
  return input;
}

ImageConfig ImageConfig::read(const Config& config) {
  ImageConfig read{.architecture = config.text("architecture", ""), .class_names = config.texts("label_names")};
  if (!find_resnet(read.architecture)) {
    const std::vector<std::string_view> known = resnet_names();
    config.refuse("architecture", fmt::format("a supported architecture: {} or {}",
                                              fmt::join(known.begin(), known.end() - 1, ", "), known.back()));
  }
  if (config.text("global_pool", "avg") != "avg") config.refuse_other_than("global_pool", "avg");
  if (!config.section("model_args").empty()) config.refuse_other_than("model_args", "absent");

  // Older files have the section's keys at the top.
  const Config section = config.has(kInputSection) ? config.section(kInputSection) : config;
  if (config.has(kInputSection) || config.has("input_size")) read.input = read_input(section);
  read.classes = config.count({"num_classes"}, section.count({"num_classes"}, 1000, kMaxExtent), kMaxExtent);
  const auto& names = read.class_names;
  if (!names.empty() && std::ssize(names) != read.classes) {
    config.refuse("label_names", fmt::format("a name for each of the {} classes", read.classes));
  }
  return read;
}

ResNetOptions ImageConfig::resnet() const {
  std::optional<ResNetOptions> options = find_resnet(architecture);
  require(options.has_value(), "there is no ResNet named '{}'. Give one of resnet_names()", architecture);
  if (input) options->channels = input->channels;
  options->classes = classes;
  return *options;
}

std::string ImageConfig::exported(const Config& original) const {
  using Json = nlohmann::json;
  const ImageInput used = input.value_or(ImageInput());
  Json json = Json::parse(original.json());
  if (original.texts("label_names") != class_names) json.erase("label_descriptions");
  json.update({{"architecture", architecture}, {"num_classes", classes}, {"label_names", class_names}});
  Json& section = json[kInputSection];
  if (!section.is_object()) section = Json::object();
  // These describe how the original was scored, and timm would prefer them to what this model was trained on.
  for (const char* stale : {"test_input_size", "test_crop_pct", "pool_size"}) section.erase(stale);
  section.update({{"num_classes", classes},
                  {"input_size", {used.channels, used.height, used.width}},
                  {"crop_pct", used.crop_fraction},
                  {"crop_mode", "center"},
                  {"interpolation", used.bicubic ? "bicubic" : "bilinear"},
                  {"mean", used.mean},
                  {"std", used.deviation},
                  {"first_conv", "conv1"},
                  {"classifier", "fc"}});
  return json.dump(2) + "\n";
}

bool is_image_model(const Config& config) {
  return config.has("architecture") && config.text("model_type", "timm_wrapper") == "timm_wrapper";
}

}  // namespace fsdp::models
