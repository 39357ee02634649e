#include "tests/data/image_files.h"

#include <stb/stb_image_write.h>
#define ZLIB_CONST
#include <zlib.h>

#include <array>

namespace fsdp::test {
namespace {

std::string big_endian(uint32_t value) {
  return {static_cast<char>(value >> 24), static_cast<char>(value >> 16), static_cast<char>(value >> 8),
          static_cast<char>(value)};
}

const Bytef* unsigned_data(const std::string& text) { return reinterpret_cast<const Bytef*>(text.data()); }

std::string pack(const std::string& contents, int window_bits) {
  z_stream stream{.next_in = unsigned_data(contents), .avail_in = static_cast<uInt>(contents.size())};
  deflateInit2(&stream, Z_BEST_SPEED, Z_DEFLATED, window_bits, 8, Z_DEFAULT_STRATEGY);
  std::string packed(deflateBound(&stream, contents.size()), '\0');
  stream.next_out = reinterpret_cast<Bytef*>(packed.data());
  stream.avail_out = packed.size();
  deflate(&stream, Z_FINISH);
  packed.resize(stream.total_out);
  deflateEnd(&stream);
  return packed;
}

std::string chunk(const char* type, const std::string& data) {
  const std::string body = type + data;
  return big_endian(data.size()) + body + big_endian(crc32_z(0, unsigned_data(body), body.size()));
}

}  // namespace

Pixels plain(int height, int width, const std::vector<uint8_t>& colour) {
  Pixels pixels{height, width, static_cast<int>(colour.size())};
  for (int i = 0; i < height * width; ++i) pixels.bytes.append(colour.begin(), colour.end());
  return pixels;
}

std::string png(const Pixels& pixels, int kind, int bits, const std::string& palette) {
  std::string rows;
  const size_t row_bytes = static_cast<size_t>(pixels.width) * pixels.channels;
  for (size_t at = 0; at < pixels.bytes.size(); at += row_bytes) rows += '\0' + pixels.bytes.substr(at, row_bytes);
  const std::string format{static_cast<char>(bits), static_cast<char>(kind), 0, 0, 0};
  return "\x89PNG\r\n\x1a\n" + chunk("IHDR", big_endian(pixels.width) + big_endian(pixels.height) + format) +
         (palette.empty() ? "" : chunk("PLTE", palette)) + chunk("IDAT", pack(rows, MAX_WBITS)) + chunk("IEND", "");
}

std::string png(const Pixels& pixels) { return png(pixels, std::array{0, 4, 2, 6}.at(pixels.channels - 1)); }

std::string jpeg(const Pixels& pixels) {
  std::string contents;
  const auto append = [](void* to, void* data, int size) {
    static_cast<std::string*>(to)->append(static_cast<const char*>(data), size);
  };
  stbi_write_jpg_to_func(append, &contents, pixels.width, pixels.height, pixels.channels, pixels.bytes.data(), 100);
  return contents;
}

std::string idx(const std::vector<uint32_t>& shape, const std::string& values) {
  std::string contents = big_endian(0x800 + shape.size());
  for (const uint32_t size : shape) contents += big_endian(size);
  return contents + values;
}

std::string gzip(const std::string& contents) { return pack(contents, MAX_WBITS + 16); }

}  // namespace fsdp::test
