#include "data/images/orientation.h"

#include <libexif/exif-data.h>

#include <algorithm>
#include <string>

namespace fsdp::data {

int read_orientation(std::string_view exif) {
  constexpr std::string_view kHeader{"Exif\0\0", 6};  // libexif needs it, and only JPEG is sure to have it.
  const std::string block = std::string(exif.starts_with(kHeader) ? "" : kHeader).append(exif);
  const std::unique_ptr<ExifData, decltype(&exif_data_unref)> data(
      exif_data_new_from_data(reinterpret_cast<const unsigned char*>(block.data()),
                              static_cast<unsigned>(block.size())),
      exif_data_unref);
  if (!data) throw std::bad_alloc();
  const ExifEntry* entry = exif_content_get_entry(data->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION);
  if (entry == nullptr || entry->format != EXIF_FORMAT_SHORT || entry->size < 2) return 1;
  const int orientation = exif_get_short(entry->data, exif_data_get_byte_order(data.get()));
  return orientation >= 1 && orientation <= 8 ? orientation : 1;
}

Image upright(const Image& stored, int orientation) {
  if (orientation == 1) return stored;
  const bool transposed = orientation >= 5;
  const bool from_bottom = orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
  const bool from_right = orientation == 2 || orientation == 3 || orientation == 7 || orientation == 8;
  const auto [height, width, channels] = stored.shape;
  const ImageShape shape = transposed ? ImageShape{width, height, channels} : stored.shape;
  std::vector<uint8_t> pixels(shape.numel());
  for (int64_t y = 0; y < shape.height; ++y) {
    for (int64_t x = 0; x < shape.width; ++x) {
      int64_t row = transposed ? x : y;
      int64_t column = transposed ? y : x;
      if (from_bottom) row = height - 1 - row;
      if (from_right) column = width - 1 - column;
      std::copy_n(&stored.pixels.values<uint8_t>()[(row * width + column) * channels], channels,
                  &pixels[(y * shape.width + x) * channels]);
    }
  }
  return {shape, SharedBytes::adopt(std::move(pixels))};
}

}  // namespace fsdp::data
