#include "data/images/image.h"

#include "runtime/check.h"

namespace fsdp::data {

void ImageShape::check(std::string_view origin) const {
  constexpr int64_t kMaxSide = int64_t{1} << 15;
  constexpr int64_t kMaxPixels = int64_t{1} << 27;
  require(height > 0 && width > 0, "{} is damaged: it claims {}×{} pixels. Replace it", origin, width, height);
  require(height <= kMaxSide && width <= kMaxSide && height * width <= kMaxPixels,
          "{} has {}×{} pixels, past the limit of {} on a side and {} in all. Scale it down", origin, width, height,
          kMaxSide, kMaxPixels);
  require(channels == 1 || channels == 3, "{} has {} channels. Give 1 or 3, after the height and the width", origin,
          channels);
}

}  // namespace fsdp::data
