#pragma once

#include <string>

namespace fsdp::data {

/// For files' names. Only ASCII letters change.
inline std::string lower_case(std::string text) {
  for (char& letter : text) {
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
  return text;
}

}  // namespace fsdp::data
