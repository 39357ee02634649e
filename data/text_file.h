#pragma once

#include <string>

#include "data/shared_bytes.h"

namespace fsdp::data {

/// A text of any size, mapped as UTF-8 with line feeds. It may have been converted from a user's file.
struct TextFile {
  std::string_view text() const { return contents.text(); }
  /// Returns a place such as "input.txt, line 7". It counts the lines, so it is for errors only.
  std::string place(size_t offset) const;

  std::string name;
  SharedBytes contents;
  std::string_view unit = "line";  // Line N of the text is this N of the user's file: its line, row or record.
};

}  // namespace fsdp::data
