#include "data/images/resize.h"

#include <stb/stb_image_resize.h>  // Debian 13 also has the header of its successor, but not the code.

#include <algorithm>
#include <new>

namespace fsdp::data {
namespace {

/// Holds, for one side, the pixels that an output can depend on, and where among them the output starts and ends.
struct Extent {
  Extent(int64_t size, int64_t scaled_size, int64_t part_first, int64_t part_count)
      : outputs(static_cast<int>(part_count)) {
    const double step = static_cast<double>(size) / static_cast<double>(scaled_size);
    const double start = static_cast<double>(part_first) * step;
    const double stop = static_cast<double>(part_first + part_count) * step;
    const double reach = 2 * std::max(step, 1.0) + 1;
    first = static_cast<int>(std::max(start - reach, 0.0));
    inputs = static_cast<int>(std::min(stop + reach, static_cast<double>(size))) - first;
    from = (start - first) / inputs;
    to = std::min((stop - first) / inputs, 1.0);
  }

  int outputs;
  int first = 0, inputs = 0;
  double from = 0, to = 0;  // These are fractions of those pixels.
};

}  // namespace

Image resize_part(const Image& image, int64_t height, int64_t width, const Rectangle& part, bool bicubic) {
  const ImageShape& from = image.shape;
  const ImageShape to{part.height, part.width, from.channels};
  const int64_t row_bytes = from.width * from.channels;
  const auto pixel = [&](int64_t y, int64_t x) { return &image.pixels.bytes()[y * row_bytes + x * from.channels]; };
  std::vector<std::byte> pixels(to.numel());
  if (height == from.height && width == from.width) {
    const int64_t count = to.width * to.channels;
    for (int64_t y = 0; y < to.height; ++y) std::copy_n(pixel(part.top + y, part.left), count, &pixels[y * count]);
  } else {
    const Extent y(from.height, height, part.top, part.height);
    const Extent x(from.width, width, part.left, part.width);
    const stbir_filter filter = bicubic ? STBIR_FILTER_CATMULLROM : STBIR_FILTER_TRIANGLE;
    if (stbir_resize_region(pixel(y.first, x.first), x.inputs, y.inputs, static_cast<int>(row_bytes), pixels.data(),
                            x.outputs, y.outputs, 0, STBIR_TYPE_UINT8, static_cast<int>(to.channels),
                            STBIR_ALPHA_CHANNEL_NONE, 0, STBIR_EDGE_CLAMP, STBIR_EDGE_CLAMP, filter, filter,
                            STBIR_COLORSPACE_LINEAR, nullptr, static_cast<float>(x.from), static_cast<float>(y.from),
                            static_cast<float>(x.to), static_cast<float>(y.to)) == 0) {
      throw std::bad_alloc();
    }
  }
  return {to, SharedBytes::adopt(std::move(pixels))};
}

}  // namespace fsdp::data
