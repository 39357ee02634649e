#pragma once

#include "data/images/image.h"
#include "fsdp/models/resnet.h"

namespace fsdp::data {

/// How one look at an image differs from the usual, which is at its centre.
struct Variation {
  int64_t down = 0, right = 0;  // In pixels of the input. What lies beyond the image is black.
  bool mirrored = false;
};

struct Augmentation {
  /// The same for the same position in a run, on any rank.
  Variation at(int64_t position, const models::ImageInput& input) const;

  bool crop = false;  // Moves the crop by up to an eighth of its size.
  bool flip = false;
  uint64_t key = 0;
};

/// Scales, crops and normalises as timm does for evaluation, into `values` of [height, width, channels].
void preprocess(const Image& image, const models::ImageInput& input, const Variation& variation,
                std::span<float> values);

}  // namespace fsdp::data
