#include "fsdp/models/resnet.h"

#include <fmt/core.h>

#include <cmath>

namespace fsdp::models {
namespace {

constexpr int64_t kBottleneckExpansion = 4;

/// Pads so that only the stride changes the image's size, and uses Kaiming initialisation in fan-out mode.
nn::Handle<nn::Conv2d> make_convolution(int64_t inputs, int64_t outputs, int64_t size, int64_t stride) {
  const Init init = Init::normal(std::sqrt(2 / static_cast<float>(outputs * size * size)));
  return nn::make<nn::Conv2d>(inputs, outputs, size,
                              nn::Conv2dOptions{.stride = stride, .padding = size / 2, .bias = false, .init = init});
}

}  // namespace

ResidualBlock::ResidualBlock(int64_t inputs, int64_t width, int64_t outputs, int64_t stride, bool bottleneck) {
  const auto add_to_branch = [&](int64_t from, int64_t to, int64_t size, int64_t step) {
    const std::string number = std::to_string(branch_.size() + 1);
    branch_.push_back(
        {adopt("conv" + number, make_convolution(from, to, size, step)), add_module<nn::BatchNorm>("bn" + number, to)});
  };
  if (bottleneck) add_to_branch(inputs, width, 1, 1);
  add_to_branch(bottleneck ? width : inputs, width, 3, stride);
  add_to_branch(width, outputs, bottleneck ? 1 : 3, 1);
  if (stride == 1 && inputs == outputs) return;
  shortcut_ = {adopt("downsample.0", make_convolution(inputs, outputs, 1, stride)),
               add_module<nn::BatchNorm>("downsample.1", outputs)};
}

nn::Variable ResidualBlock::Normalized::operator()(const nn::Variable& x) const { return norm(convolution(x)); }

nn::Variable ResidualBlock::forward(const nn::Variable& x) const {
  nn::Variable y = branch_.front()(x);
  for (const Normalized& layer : std::span(branch_).subspan(1)) y = layer(nn::relu(y));
  return nn::relu(y + (shortcut_ ? (*shortcut_)(x) : x));
}

std::vector<std::string_view> resnet_names() { return {"resnet8", "resnet18", "resnet50"}; }

std::optional<ResNetOptions> find_resnet(std::string_view name) {
  if (name == "resnet8") return ResNetOptions{.stages = {1, 1, 1}, .width = 16, .small_images = true};
  if (name == "resnet18") return ResNetOptions{};
  if (name == "resnet50") return ResNetOptions{.stages = {3, 4, 6, 3}, .bottlenecks = true};
  return {};
}

ResNet::ResNet(const ResNetOptions& options)
    : options_(options),
      pools_(!options.small_images),
      stride_(pools_ ? 4 : 1),
      stem_(adopt("conv1", make_convolution(options.channels, options.width, pools_ ? 7 : 3, pools_ ? 2 : 1))),
      norm_(add_module<nn::BatchNorm>("bn1", options.width)) {
  int64_t inputs = options.width;
  for (size_t stage = 0; stage < options.stages.size(); ++stage) {
    const int64_t width = options.width << stage;
    const int64_t outputs = options.bottlenecks ? kBottleneckExpansion * width : width;
    for (int64_t block = 0; block < options.stages[stage]; ++block) {
      const int64_t stride = stage > 0 && block == 0 ? 2 : 1;
      residuals_.push_back(add_block<ResidualBlock>(fmt::format("layer{}.{}", stage + 1, block), inputs, width, outputs,
                                                    stride, options.bottlenecks));
      inputs = outputs;
      stride_ *= stride;
    }
  }
  head_ = add_module<nn::Linear>("fc", inputs, options.classes);
}

nn::Variable ResNet::forward(const nn::Variable& images) const {
  nn::Variable x = nn::relu(norm_(stem_(images)));
  if (pools_) x = nn::max_pool2d(x, {.size = 3, .stride = 2, .padding = 1});
  for (const auto& block : residuals_) x = block(x);
  return head_(nn::global_avg_pool(x));
}

void ResNet::shard(nn::JobContext& context, const nn::ShardOptions& options) {
  nn::ShardOptions own = options;
  own.precision.buffers = DType::kFloat32;
  Stack::shard(context, own);
  nn::synchronize_batch_norms(*this, context.group());
}

}  // namespace fsdp::models
