#include "data/text_file.h"

#include <fmt/core.h>

#include <algorithm>

namespace fsdp::data {

std::string TextFile::place(size_t offset) const {
  return fmt::format("{}, {} {}", name, unit, std::ranges::count(text().substr(0, offset), '\n') + 1);
}

}  // namespace fsdp::data
