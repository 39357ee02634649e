#pragma once

#include "data/images/image.h"

namespace fsdp::data {

struct Rectangle {
  int64_t top = 0;
  int64_t left = 0;
  int64_t height = 0;
  int64_t width = 0;
};

/// Returns the `part` of what the image would be at `height` by `width`. Shrinking averages, as it does in Pillow.
Image resize_part(const Image& image, int64_t height, int64_t width, const Rectangle& part, bool bicubic);

}  // namespace fsdp::data
