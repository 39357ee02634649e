#pragma once

#include <cstdint>
#include <string_view>

namespace fsdp::data {

/// Reads the unsigned number in up to four bytes.
inline int64_t big_endian(std::string_view bytes) {
  int64_t value = 0;
  for (const char byte : bytes) value = value << 8 | static_cast<uint8_t>(byte);
  return value;
}

}  // namespace fsdp::data
