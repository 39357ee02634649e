#pragma once

#include "fsdp/models/model.h"

namespace fsdp::models {

struct RegNetOptions {
  /// A stage's first block halves the height and the width.
  struct Stage {
    int64_t width = 0;
    int64_t depth = 0;
  };

  static RegNetOptions y_16gf() { return {.stages = {{224, 2}, {448, 4}, {1232, 11}, {3024, 1}}, .group_width = 112}; }

  int64_t channels = 3;
  int64_t stem_width = 32;
  std::vector<Stage> stages{};
  /// The number of channels in a group of the 3x3 convolutions, which divides the width of every stage.
  int64_t group_width = 8;
  /// The width of squeeze-and-excitation, as a part of the block's input. Zero leaves it out, which makes a RegNetX.
  double se_ratio = 0.25;
};

/// RegNetY without a classifier, under torchvision's names.
class RegNet : public Stack {
 public:
  explicit RegNet(const RegNetOptions& options);

  /// Turns images into [batch, features].
  nn::Variable forward(const nn::Variable& images) const;
  int64_t features() const { return features_; }

 private:
  class Block;

  nn::Handle<nn::Sequential> stem_;
  std::vector<nn::Handle<Block>> trunk_;
  int64_t features_;
};

}  // namespace fsdp::models
