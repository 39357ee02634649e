#pragma once

#include <string>
#include <string_view>

namespace fsdp::test {

inline constexpr int32_t kEndOfText = 266, kTurnStart = 267, kTurnEnd = 268;

/// A tokenizer.json like GPT-2's. Ids below 256 are bytes, and the ten after are "bc", "ab", "aa", " a", "\n\n", ".\n",
/// "12", "'s", "é" and "abc", merged in that order: the last from "ab" and "c". Then come <|endoftext|>, <|im_start|>
/// and <|im_end|>. `patch` changes it, as a JSON merge patch.
std::string small_tokenizer(std::string_view patch = "{}");

}  // namespace fsdp::test
