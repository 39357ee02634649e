#pragma once

#include <array>
#include <optional>

#include "fsdp/nn/batch_norm.h"
#include "fsdp/nn/layers.h"
#include "fsdp/nn/vision.h"
#include "models/stack.h"

namespace fsdp::models {

/// The defaults are ResNet-18's.
struct ResNetOptions {
  /// Blocks in each stage. Every stage after the first doubles the width and halves the image.
  std::vector<int64_t> stages{2, 2, 2, 2};
  int64_t width = 64;
  bool bottlenecks = false;
  /// A 3×3 stem that keeps the image's size, in place of the 7×7 one and its pooling, which quarter it.
  bool small_images = false;
  int64_t channels = 3;
  int64_t classes = 1000;
};

std::vector<std::string_view> resnet_names();
std::optional<ResNetOptions> find_resnet(std::string_view name);

class ResidualBlock;

/// With the names, the layouts and the initialisation that it has in torchvision.
class ResNet : public Stack {
 public:
  /// The parameters that depend on the classes.
  static constexpr std::array<const char*, 2> kHead{"fc.weight", "fc.bias"};

  explicit ResNet(const ResNetOptions& options = {});

  /// From [batch, height, width, channels] to logits of [batch, classes].
  nn::Variable forward(const nn::Variable& images) const;

  /// Also synchronises batch norm over all ranks. Its running statistics stay in fp32, since a step's change to them is
  /// below a half type's precision.
  void shard(nn::JobContext& context, const nn::ShardOptions& options) override;

  const ResNetOptions& options() const { return options_; }
  /// The side of the square of pixels that becomes one position in the last stage.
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

}  // namespace fsdp::models
