#include "fsdp/models/regnet.h"

#include <cmath>

#include "fsdp/nn/batch_norm.h"
#include "fsdp/nn/vision.h"
#include "models/check.h"

namespace fsdp::models {
namespace {

/// Returns Kaiming initialisation in fan-out mode.
Init first_weights(int64_t outputs, int64_t size) {
  return Init::normal(std::sqrt(2 / static_cast<float>(outputs * size * size)));
}

nn::Handle<nn::Sequential> normalized_convolution(int64_t inputs, int64_t outputs, int64_t size, int64_t stride = 1,
                                                  int64_t groups = 1) {
  const nn::Conv2dOptions options{
      .stride = stride, .padding = size / 2, .groups = groups, .bias = false, .init = first_weights(outputs, size)};
  const auto convolution = nn::make<nn::Conv2d>(inputs, outputs, size, options);
  return nn::make<nn::Sequential>(convolution, nn::make<nn::BatchNorm>(outputs));
}

void check_options(const RegNetOptions& options) {
  require(!options.stages.empty(), "a RegNet needs at least one stage");
  require(options.se_ratio >= 0 && options.se_ratio <= 1, "a RegNet needs an se_ratio from 0 to 1, not {}",
          options.se_ratio);
  for (const auto& [width, depth] : options.stages) {
    require(depth >= 1 && options.group_width >= 1 && width >= 1 && width % options.group_width == 0,
            "a RegNet cannot have a stage of width {} and depth {} with a group width of {}. All must be positive, and "
            "the last must divide the first",
            width, depth, options.group_width);
  }
}

}  // namespace

class RegNet::Block : public nn::Module {
  class SqueezeExcitation : public nn::Module {
   public:
    SqueezeExcitation(int64_t width, int64_t squeezed)
        : fc1_(project("fc1", width, squeezed)), fc2_(project("fc2", squeezed, width)) {}

    nn::Variable forward(const nn::Variable& x) const {
      const Shape& shape = x.shape();
      const nn::Variable gate = fc2_(nn::relu(fc1_(nn::avg_pool2d(x, {.size = {shape[1], shape[2]}}))));
      return nn::gate_channels(x, nn::reshape(gate, {shape[0], shape[3]}));
    }

   private:
    nn::Handle<nn::Conv2d> project(const std::string& name, int64_t inputs, int64_t outputs) {
      return add_module<nn::Conv2d>(name, inputs, outputs, 1, nn::Conv2dOptions{.init = first_weights(outputs, 1)});
    }

    nn::Handle<nn::Conv2d> fc1_, fc2_;
  };

 public:
  Block(int64_t inputs, int64_t width, int64_t stride, const RegNetOptions& options) {
    if (stride != 1 || inputs != width) projection_ = adopt("proj", normalized_convolution(inputs, width, 1, stride));
    a_ = adopt("f.a", normalized_convolution(inputs, width, 1));
    b_ = adopt("f.b", normalized_convolution(width, width, 3, stride, width / options.group_width));
    if (options.se_ratio > 0) {
      // Ties go to even, as in Python.
      const int64_t squeezed = std::llrint(options.se_ratio * static_cast<double>(inputs));
      require(squeezed >= 1, "an se_ratio of {} leaves none of {} channels. Raise it, or give 0", options.se_ratio,
              inputs);
      excitation_ = add_module<SqueezeExcitation>("f.se", width, squeezed);
    }
    c_ = adopt("f.c", normalized_convolution(width, width, 1));
  }

  nn::Variable forward(const nn::Variable& x) const {
    nn::Variable y = nn::relu(a_(x));
    y = nn::relu(b_(y));
    if (excitation_) y = (*excitation_)(y);
    y = c_(y);
    y = y + (projection_ ? (*projection_)(x) : x);
    return nn::relu(y);
  }

 private:
  std::optional<nn::Handle<nn::Sequential>> projection_;
  nn::Handle<nn::Sequential> a_, b_, c_;
  std::optional<nn::Handle<SqueezeExcitation>> excitation_;
};

RegNet::RegNet(const RegNetOptions& options)
    : stem_(adopt("stem", normalized_convolution(options.channels, options.stem_width, 3, 2))),
      features_(options.stem_width) {
  check_options(options);
  for (size_t stage = 0; stage < options.stages.size(); ++stage) {
    const auto [width, depth] = options.stages[stage];
    for (int64_t index = 0; index < depth; ++index) {
      const std::string name = fmt::format("trunk_output.block{0}.block{0}-{1}", stage + 1, index);
      trunk_.push_back(add_block<Block>(name, features_, width, index == 0 ? 2 : 1, options));
      features_ = width;
    }
  }
}

nn::Variable RegNet::forward(const nn::Variable& images) const {
  nn::Variable x = nn::relu(stem_(images));
  for (const auto& block : trunk_) x = block(x);
  return nn::global_avg_pool(x);
}

}  // namespace fsdp::models
