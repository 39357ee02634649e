#pragma once

#include <string>

namespace fsdp::data {

/// Changes ASCII letters only, which is enough for the names of files.
inline std::string lower_case(std::string text) {
  for (char& letter : text) {
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
  return text;
}

}  // namespace fsdp::data
