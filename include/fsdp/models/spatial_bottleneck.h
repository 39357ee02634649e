#pragma once

#include <array>
#include <functional>

#include "fsdp/nn/group.h"
#include "fsdp/nn/module.h"

namespace fsdp::models {

struct SpatialBottleneckOptions {
  enum class Norm : uint8_t {
    kFrozen,        // FrozenBatchNorm, without an epsilon.
    kSynchronized,  // BatchNorm over the group, and so over the whole images.
  };

  int64_t inputs = 0;
  int64_t middle = 0;
  int64_t outputs = 0;
  int64_t stride = 1;
  /// Whether the first convolution takes the stride, as in the original ResNet, or the 3x3, as in torchvision's.
  bool stride_in_1x1 = true;
  int64_t dilation = 1;
  Norm norm = Norm::kFrozen;
};

/// ResNet's bottleneck block, under torchvision's names, for images too large for one device. The ranks of `group` hold
/// equal slices of the height, in order from the top, and each gets its slice of the result.
/// Forward and backward are collective. They throw on all ranks of the group if the slices differ in shape, or have a
/// height that the stride does not divide or that is less than the dilation.
class SpatialBottleneck : public nn::Module {
 public:
  explicit SpatialBottleneck(const SpatialBottleneckOptions& options, const nn::Group& group = {});

  nn::Variable forward(const nn::Variable& x) const;

 private:
  using Layer = std::function<nn::Variable(const nn::Variable&)>;

  std::array<Layer, 3> layers_;  // Each is a convolution and its norm.
  Layer downsample_;             // It is null where the shortcut is the identity.
};

/// Call this once a model whose images are split over groups like `group` is sharded. Gradients are then summed within
/// a group, whose ranks hold parts of the same samples, and combine between groups as the job's options say. The model
/// may be sharded over any of the ranks.
void sum_gradients_within(const nn::Group& group, const nn::Module& model, nn::JobContext& context);

}  // namespace fsdp::models
