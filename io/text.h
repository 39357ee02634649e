// Text as editors save it, turned into the UTF-8 with line feeds that the rest of the code expects.
#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "io/file.h"

namespace fsdp {

/// How a file's text is stored.
struct TextForm {
  std::string_view encoding = "UTF-8";  // As ICU names it.
  size_t mark_bytes = 0;                // Of the byte-order mark.
  bool carriage_returns = false;        // Lines end in CR LF or CR.

  /// True if the bytes after the mark can be used as they are.
  bool plain() const { return encoding == "UTF-8" && !carriage_returns; }
};

/// Throws, naming `path` and a remedy, if the bytes are compressed, or an archive or a document such as a PDF.
void refuse_packed_file(std::string_view bytes, const Path& path);

/// The encoding is UTF-8 unless a byte-order mark names another. Throws, naming `path`, if the bytes are not text.
TextForm detect_text_form(std::string_view bytes, const Path& path);

/// Passes the plain form of `bytes` to `write`, piece by piece. Unless they are the `whole` file, they may end within
/// a character.
void decode_text(std::string_view bytes, const Path& path, const std::function<void(std::string_view)>& write,
                 bool whole = true);

/// The plain form of a small file. Refuses one of more than `max_bytes`.
std::string read_text(const Path& path, int64_t max_bytes);

}  // namespace fsdp
