#pragma once

#include <string>

#include "data/images/image.h"

namespace fsdp::data {

/// A JPEG, PNG, WebP or BMP file, known by its contents and not by its name. Errors name it.
class ImageFile {
 public:
  /// Reads the file, and checks all that can be checked without decoding: its size, its end and a PNG's checksums.
  explicit ImageFile(const Path& path);

  std::string_view contents() const { return contents_; }

  /// Turns the image upright as its EXIF says. Drops transparency, and the lower half of 16 bits.
  Image decode() const;

 private:
  [[noreturn]] void fail_as_damaged(std::string_view why) const;
  void check_png();
  void check_jpeg();
  void check_webp();
  void check_bmp();
  Image decode_webp() const;
  Image decode_with_stb() const;

  std::string name_;
  std::string contents_;
  ImageShape shape_;  // This is the shape before the image is turned upright.
  std::string exif_;
};

}  // namespace fsdp::data
