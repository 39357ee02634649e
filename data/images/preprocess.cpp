#include "data/images/preprocess.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "data/images/resize.h"
#include "runtime/hash.h"

namespace fsdp::data {
namespace {

/// Returns the least size with the image's proportions that covers the input and its margin.
ImageShape scaled_shape(const ImageShape& image, const models::ImageInput& input) {
  const auto with_margin = [&](int64_t side) {
    return static_cast<int64_t>(static_cast<double>(side) / input.crop_fraction);
  };
  const int64_t height = with_margin(input.height);
  const int64_t width = with_margin(input.width);
  return {.height = std::max(height, width * image.height / image.width),
          .width = std::max(width, height * image.width / image.height)};
}

/// Halves go to the even side, as in torchvision.
int64_t centred(int64_t inner, int64_t outer) { return std::lrint(static_cast<double>(outer - inner) / 2); }

/// Grey is repeated for a model that takes colour. For one that takes grey, colour has ITU-R 601's weights.
float channel_value(const uint8_t* pixel, int64_t channels, int64_t channel, int64_t wanted_channels) {
  if (channels == 1) return pixel[0];
  if (wanted_channels == 3) return pixel[channel];
  return static_cast<float>(299 * pixel[0] + 587 * pixel[1] + 114 * pixel[2]) / 1000;
}

}  // namespace

Variation Augmentation::at(int64_t position, const models::ImageInput& input) const {
  const uint64_t own = derive_key(key, static_cast<uint64_t>(position));
  const auto shift = [&](std::string_view way, int64_t side) {
    const int64_t most = crop ? side / 8 : 0;
    return static_cast<int64_t>(derive_key(own, way) % (2 * most + 1)) - most;
  };
  return {shift("down", input.height), shift("right", input.width), flip && derive_key(own, "flip") % 2 == 1};
}

void preprocess(const Image& image, const models::ImageInput& input, const Variation& variation,
                std::span<float> values) {
  const ImageShape scaled = scaled_shape(image.shape, input);
  const int64_t top = centred(input.height, scaled.height) + variation.down;
  const int64_t left = centred(input.width, scaled.width) + variation.right;
  Rectangle seen{.top = std::max<int64_t>(top, 0), .left = std::max<int64_t>(left, 0)};
  seen.height = std::min(top + input.height, scaled.height) - seen.top;
  seen.width = std::min(left + input.width, scaled.width) - seen.left;
  const Image part = resize_part(image, scaled.height, scaled.width, seen, input.bicubic);

  std::array<float, 3> scale{}, black{};
  for (int64_t channel = 0; channel < input.channels; ++channel) {
    scale[channel] = static_cast<float>(1 / (255 * input.deviation[channel]));
    black[channel] = static_cast<float>(-input.mean[channel] / input.deviation[channel]);
  }
  const uint8_t* pixels = part.pixels.values<uint8_t>().data();
  float* value = values.data();
  for (int64_t y = 0; y < input.height; ++y) {
    const int64_t row = top + y - seen.top;
    for (int64_t x = 0; x < input.width; ++x) {
      const int64_t column = left + (variation.mirrored ? input.width - 1 - x : x) - seen.left;
      if (row < 0 || row >= seen.height || column < 0 || column >= seen.width) {
        value = std::copy_n(black.begin(), input.channels, value);
        continue;
      }
      const uint8_t* pixel = pixels + (row * seen.width + column) * part.shape.channels;
      for (int64_t channel = 0; channel < input.channels; ++channel) {
        *value++ = channel_value(pixel, part.shape.channels, channel, input.channels) * scale[channel] + black[channel];
      }
    }
  }
}

}  // namespace fsdp::data
