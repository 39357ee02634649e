// ResNets, and the config.json that timm writes for an image classifier.
#pragma once

#include <array>
#include <optional>

#include "fsdp/models/model.h"
#include "fsdp/nn/batch_norm.h"
#include "fsdp/nn/vision.h"

namespace fsdp::models {

/// The defaults are ResNet-18's.
struct ResNetOptions {
  /// The number of blocks in each stage. Every stage after the first doubles the width and halves the image.
  std::vector<int64_t> stages{2, 2, 2, 2};
  int64_t width = 64;
  bool bottlenecks = false;
  /// Gives a 3×3 stem that keeps the image's size, in place of the 7×7 stem and its pooling, which quarter it.
  bool small_images = false;
  int64_t channels = 3;
  int64_t classes = 1000;
};

/// Returns the names that find_resnet knows, such as "resnet50".
std::vector<std::string_view> resnet_names();
std::optional<ResNetOptions> find_resnet(std::string_view name);

/// Two 3×3 convolutions, or in a bottleneck one between two of 1×1, with a shortcut. The first 3×3 has the stride.
class ResidualBlock : public nn::Module {
 public:
  ResidualBlock(int64_t inputs, int64_t width, int64_t outputs, int64_t stride, bool bottleneck);

  nn::Variable forward(const nn::Variable& x) const;

 private:
  struct Normalized {
    nn::Variable operator()(const nn::Variable& x) const;

    nn::Handle<nn::Conv2d> convolution;
    nn::Handle<nn::BatchNorm> norm;
  };

  std::vector<Normalized> branch_;
  std::optional<Normalized> shortcut_;
};

/// Its parameters have the names, the layouts and the initialisation that they have in torchvision.
class ResNet : public Stack {
 public:
  /// These parameters depend on the classes.
  static constexpr std::array<const char*, 2> kHead{"fc.weight", "fc.bias"};

  explicit ResNet(const ResNetOptions& options = {});

  /// Turns images of [batch, height, width, channels] into logits of [batch, classes].
  nn::Variable forward(const nn::Variable& images) const;

  /// Also turns batch norm into SyncBN over all ranks. The running statistics stay in fp32, since a step's change to
  /// them is below a half type's precision.
  void shard(nn::JobContext& context, const nn::ShardOptions& options = {}) override;

  const ResNetOptions& options() const { return options_; }
  /// Returns the side of the square of pixels that becomes one position in the last stage.
  int64_t stride() const { return stride_; }

 private:
  ResNetOptions options_;
  bool pools_;
  int64_t stride_;
  nn::Handle<nn::Conv2d> stem_;
  nn::Handle<nn::BatchNorm> norm_;
  std::vector<nn::Handle<ResidualBlock>> residuals_;
  nn::Handle<nn::Linear> head_;
};

/// A model may ask for images with sides of up to this many pixels.
inline constexpr int64_t kMaxInputSide = 4096;

/// Says how an image becomes a model's input. The defaults are timm's.
struct ImageInput {
  /// Returns the input of a model that starts afresh, which cuts off no margin.
  static ImageInput whole(int64_t channels, int64_t height, int64_t width);

  int64_t channels = 3;
  int64_t height = 224;
  int64_t width = 224;
  /// An image is scaled until the input is this much of it, along the side that fits more tightly. The rest is cut off.
  double crop_fraction = 0.875;
  bool bicubic = true;  // Otherwise the scaling is bilinear.
  /// These normalise each channel, whose values are from 0 to 1.
  std::vector<double> mean{0.485, 0.456, 0.406};
  std::vector<double> deviation{0.229, 0.224, 0.225};
};

struct ImageConfig {
  /// Reads timm's config, and refuses an architecture or a setting that it could only approximate.
  static ImageConfig read(const Config& config);

  /// Returns the options of the ResNet that the config describes.
  ResNetOptions resnet() const;
  /// Returns the text of the config.json that goes beside the weights. It keeps the other keys of `original`.
  std::string exported(const Config& original = {}) const;

  std::string architecture;  // It is one of resnet_names().
  int64_t classes = 0;
  std::vector<std::string> class_names;  // There is a name for each class, or there are none.
  std::optional<ImageInput> input;
};

/// Returns true for a config in timm's form, and false for one in that of transformers.
bool is_image_model(const Config& config);

}  // namespace fsdp::models
