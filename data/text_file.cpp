#include "data/text_file.h"

#include <algorithm>

#include "io/text.h"
#include "runtime/check.h"

namespace fsdp::data {

TextFile TextFile::decode(const SharedBytes& bytes, const Path& path) {
  refuse_packed_file(bytes.text(), path);
  TextForm form;
  try {
    form = detect_text_form(bytes.text(), path);
  } catch (const Error& error) {
    fail("{}. If it holds tokens, end its name in .bin", error.what());
  }
  if (form.plain()) return {path, bytes.slice(form.mark_bytes)};

  const File copy = File::temporary();
  decode_text(bytes.text(), path, [&](std::string_view piece) { copy.append(piece); });
  return {path, SharedBytes(copy.map()),
          fmt::format(" in {}{}", form.encoding, form.carriage_returns ? " with carriage returns" : "")};
}

std::string TextFile::place(size_t offset) const {
  return fmt::format("{}, line {}", name, std::ranges::count(text().substr(0, offset), '\n') + 1);
}

}  // namespace fsdp::data
