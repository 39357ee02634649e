// The contents of files with images.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace fsdp::test {

struct Pixels {
  int height, width, channels;
  std::string bytes;
};

/// Every pixel has these values, one for each channel.
Pixels plain(int height, int width, const std::vector<uint8_t>& colour);

/// `kind` and `bits` are PNG's colour type and depth. `pixels.channels` counts a pixel's bytes.
std::string png(const Pixels& pixels, int kind, int bits = 8, const std::string& palette = "");
std::string png(const Pixels& pixels);
std::string jpeg(const Pixels& pixels);
std::string idx(const std::vector<uint32_t>& shape, const std::string& values);
std::string gzip(const std::string& contents);

}  // namespace fsdp::test
