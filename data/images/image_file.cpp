#include "data/images/image_file.h"

#include <stb/stb_image.h>
#include <webp/decode.h>
#include <webp/demux.h>
#include <zlib.h>

#include <cstdlib>
#include <cstring>

#include "data/images/big_endian.h"
#include "data/images/orientation.h"
#include "fsdp/core/format.h"
#include "runtime/check.h"

namespace fsdp::data {
namespace {

constexpr int64_t kMaxFileBytes = int64_t{256} << 20;
constexpr std::string_view kPngStart = "\x89PNG\r\n\x1a\n";
constexpr std::string_view kJpegStart = "\xff\xd8";
constexpr std::string_view kJpegEnd = "\xff\xd9";
constexpr std::string_view kCutShort = "it is cut short";

const unsigned char* unsigned_data(std::string_view text) {
  return reinterpret_cast<const unsigned char*>(text.data());
}

bool is_webp(std::string_view contents) {
  return contents.size() >= 12 && contents.starts_with("RIFF") && contents.substr(8, 4) == "WEBP";
}

/// Owns the pixels that stb has allocated.
struct Decoded {
  const stbi_uc* data() const { return pixels.get(); }
  const stbi_uc* begin() const { return data(); }
  const stbi_uc* end() const { return data() + count; }

  std::unique_ptr<stbi_uc, decltype(&stbi_image_free)> pixels;
  int64_t count;
};

std::string_view failure_reason() {
  const char* reason = stbi_failure_reason();
  return reason != nullptr && *reason != '\0' ? reason : "it cannot be decoded";
}

}  // namespace

ImageFile::ImageFile(const Path& path) : name_(path) {
  const File file(path, File::Mode::kRead);
  require(file.size() <= kMaxFileBytes, "{} has {}, past the limit of {} for an image. Scale it down", name_,
          format_bytes(file.size()), format_bytes(kMaxFileBytes));
  contents_.resize(file.size());
  file.read(0, std::as_writable_bytes(std::span(contents_)));

  // stb ignores checksums, and some of its versions make up what is missing from a file.
  if (contents_.starts_with(kPngStart)) {
    check_png();
  } else if (contents_.starts_with(kJpegStart)) {
    check_jpeg();
  } else if (is_webp(contents_)) {
    check_webp();
  } else if (contents_.starts_with("BM")) {
    check_bmp();
  } else {
    fail("{} is {}neither a JPEG nor a PNG, WebP or BMP image. Convert it to one of those, or remove it", name_,
         contents_.empty() ? "empty, so " : "");
  }
  shape_.check(name_);
}

void ImageFile::fail_as_damaged(std::string_view why) const {
  fail("the image {} is damaged: {}. Replace it, or remove it unless a run is to resume on this data", name_, why);
}

void ImageFile::check_png() {
  // A chunk is its length, its type, its data, and a checksum of the last two.
  constexpr size_t kField = 4;
  constexpr int kColourBit = 2;
  std::string_view rest = contents().substr(kPngStart.size());
  for (std::string_view chunk; !chunk.starts_with("IEND"); rest.remove_prefix(chunk.size() + 2 * kField)) {
    const size_t length = big_endian(rest.substr(0, kField));
    if (rest.size() < length + 3 * kField) fail_as_damaged(kCutShort);
    chunk = rest.substr(kField, kField + length);
    const auto stated = static_cast<uLong>(big_endian(rest.substr(kField + chunk.size(), kField)));
    // A small first letter marks a chunk that has no bearing on the pixels.
    if (chunk.front() < 'a' && crc32_z(0, unsigned_data(chunk), chunk.size()) != stated) {
      fail_as_damaged("a checksum differs");
    }
    if (chunk.starts_with("eXIf")) exif_ = chunk.substr(kField);
    if (chunk.starts_with("IHDR") && length == 13 && shape_.channels == 0) {
      shape_ = {.height = big_endian(chunk.substr(8, kField)),
                .width = big_endian(chunk.substr(4, kField)),
                .channels = (chunk[13] & kColourBit) != 0 ? 3 : 1};
    }
  }
}

void ImageFile::check_jpeg() {
  // A segment is 0xff, its type, and data that starts with its own length. Those before the first scan are stepped
  // over, since one may hold a thumbnail with an end of its own.
  constexpr int64_t kStartOfScan = 0xda;
  constexpr int64_t kExifOrXmp = 0xe1;
  const auto starts_frame = [](int64_t type) { return type >> 4 == 0xc && (type == 0xc0 || type % 4 != 0); };
  std::string_view rest = contents().substr(kJpegStart.size());
  std::string tidy(kJpegStart);  // This copy drops the bytes between segments, which stb alone refuses.
  for (int64_t type = 0; type != kStartOfScan;) {
    const size_t at = rest.find_first_not_of('\xff', rest.find('\xff'));
    if (at == std::string_view::npos) fail_as_damaged(kCutShort);
    type = big_endian(rest.substr(at, 1));
    rest.remove_prefix(at + 1);
    const size_t length = big_endian(rest.substr(0, 2));
    if (rest.size() < length) fail_as_damaged(kCutShort);
    if (starts_frame(type) && length >= 8 && shape_.channels == 0) {
      require(type <= 0xc2 && rest[2] == 8,
              "{} is a lossless, arithmetic or 12-bit JPEG, which is not supported. Convert it to PNG", name_);
      shape_ = {.height = big_endian(rest.substr(3, 2)),
                .width = big_endian(rest.substr(5, 2)),
                .channels = rest[7] == 1 ? 1 : 3};
    }
    if (type == kExifOrXmp && exif_.empty() && length >= 6 && rest.substr(2, 4) == "Exif")
      exif_ = rest.substr(2, length - 2);
    tidy.append({'\xff', static_cast<char>(type)}).append(rest.substr(0, length));
    rest.remove_prefix(length);
  }
  if (rest.find(kJpegEnd) == std::string_view::npos) fail_as_damaged(kCutShort);
  if (tidy.size() + rest.size() < contents_.size()) contents_ = std::move(tidy.append(rest));
}

void ImageFile::check_webp() {
  const WebPData data{unsigned_data(contents_), contents_.size()};
  const std::unique_ptr<WebPDemuxer, decltype(&WebPDemuxDelete)> file(WebPDemux(&data), WebPDemuxDelete);
  if (!file) fail_as_damaged("it is cut short, or its chunks are wrong");
  require((WebPDemuxGetI(file.get(), WEBP_FF_FORMAT_FLAGS) & ANIMATION_FLAG) == 0,
          "{} is an animation. Save one of its frames in its place, or remove it", name_);
  shape_ = {.height = WebPDemuxGetI(file.get(), WEBP_FF_CANVAS_HEIGHT),
            .width = WebPDemuxGetI(file.get(), WEBP_FF_CANVAS_WIDTH),
            .channels = 3};
  if (WebPChunkIterator exif; WebPDemuxGetChunk(file.get(), "EXIF", 1, &exif) != 0) {
    exif_.assign(reinterpret_cast<const char*>(exif.chunk.bytes), exif.chunk.size);
    WebPDemuxReleaseChunkIterator(&exif);
  }
}

void ImageFile::check_bmp() {
  constexpr size_t kHeaderBytes = 54;
  if (contents_.size() < kHeaderBytes) fail_as_damaged(kCutShort);
  const auto field = [&](size_t offset) {
    int32_t value = 0;
    std::memcpy(&value, &contents_[offset], sizeof value);
    return int64_t{value};
  };
  const int64_t pixels_offset = field(10), info_bytes = field(14), bits = field(28) & 0xffff, compression = field(30);
  require(info_bytes >= 40 && (compression == 0 || compression == 3),
          "{} is a compressed or OS/2 BMP, which is not supported. Convert it to PNG", name_);
  shape_ = {.height = std::abs(field(22)), .width = field(18), .channels = 3};  // A negative height puts the top first.
  shape_.check(name_);
  const int64_t row_bytes = (shape_.width * bits + 31) / 32 * 4;
  if (pixels_offset < 14 + info_bytes || pixels_offset + row_bytes * shape_.height > std::ssize(contents_)) {
    fail_as_damaged(kCutShort);
  }
}

Image ImageFile::decode() const {
  const Image stored = is_webp(contents_) ? decode_webp() : decode_with_stb();
  return exif_.empty() ? stored : upright(stored, read_orientation(exif_));
}

Image ImageFile::decode_webp() const {
  std::vector<uint8_t> pixels(shape_.numel());
  if (WebPDecodeRGBInto(unsigned_data(contents_), contents_.size(), pixels.data(), pixels.size(),
                        static_cast<int>(shape_.width * shape_.channels)) == nullptr) {
    fail_as_damaged("it cannot be decoded");
  }
  return {shape_, SharedBytes::adopt(std::move(pixels))};
}

Image ImageFile::decode_with_stb() const {
  int width = 0, height = 0, stored_channels = 0;
  Decoded decoded{{stbi_load_from_memory(unsigned_data(contents_), static_cast<int>(contents_.size()), &width, &height,
                                         &stored_channels, static_cast<int>(shape_.channels)),
                   stbi_image_free},
                  shape_.numel()};
  if (!decoded.pixels) fail_as_damaged(failure_reason());
  if (width != shape_.width || height != shape_.height) fail_as_damaged("it states two sizes");
  return {shape_, SharedBytes::adopt(std::move(decoded))};
}

}  // namespace fsdp::data
