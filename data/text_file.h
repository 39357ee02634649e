#pragma once

#include <string>

#include "data/shared_bytes.h"

namespace fsdp::data {

/// A text of any size, mapped as UTF-8 with line feeds.
struct TextFile {
  /// If the bytes are in another form, they are converted into a temporary file.
  static TextFile decode(const SharedBytes& bytes, const Path& path);

  std::string_view text() const { return contents.text(); }
  /// Returns a place such as "input.txt, line 7". It counts the lines, so it is for errors only.
  std::string place(size_t offset) const;

  std::string name;
  SharedBytes contents;
  std::string conversion;  // The log adds this: " in UTF-16LE", or nothing if the bytes were used as they are.
};

}  // namespace fsdp::data
