// The patterns of a tokenizer.json are written for Oniguruma, and are matched here by PCRE2.
#pragma once

#include <string>
#include <string_view>

namespace fsdp::data {

inline constexpr size_t kMaxPatternBytes = 8192;

struct Translation {
  std::string pcre2;  // This has the same matches as the original.
  /// This matches between two characters if no attempt at a match that has taken the first can take or test the second.
  /// The matches in a text are then those in its two parts. It is empty if the original looks behind.
  std::string seams;
};

/// Refuses by name whatever the two engines might match differently.
Translation translate_oniguruma(std::string_view expression);

}  // namespace fsdp::data
