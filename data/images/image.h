#pragma once

#include <cstdint>
#include <string_view>

#include "data/shared_bytes.h"

namespace fsdp::data {

struct ImageShape {
  int64_t numel() const { return height * width * channels; }
  /// Throws, naming `origin`, unless it has pixels and is within the limits that docs/data.md states.
  void check(std::string_view origin) const;

  int64_t height = 0;
  int64_t width = 0;
  int64_t channels = 0;  // 1 for grey, or 3 for RGB.
};

/// An image has a byte for each channel of each pixel, row by row.
struct Image {
  ImageShape shape;
  SharedBytes pixels;
};

}  // namespace fsdp::data
