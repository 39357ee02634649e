#pragma once

#include "data/images/image.h"
#include "fsdp/models/resnet.h"

namespace fsdp::data {

/// Says how one augmented view of an image differs from its centre crop.
struct Variation {
  int64_t down = 0, right = 0;  // The shift is in pixels of the input. What lies beyond the image is black.
  bool mirrored = false;
};

struct Augmentation {
  /// Returns the same variation for the same position in a run, on any rank.
  Variation at(int64_t position, const models::ImageInput& input) const;

  bool crop = false;  // Moves the crop by up to an eighth of its size.
  bool flip = false;
  uint64_t key = 0;
};

/// Scales, crops and normalises as timm does for evaluation, into `values` of [height, width, channels].
void preprocess(const Image& image, const models::ImageInput& input, const Variation& variation,
                std::span<float> values);

}  // namespace fsdp::data
