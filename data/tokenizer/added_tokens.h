#pragma once

#include <array>
#include <functional>
#include <map>

#include "data/tokenizer/spec.h"

namespace fsdp::data {

/// Finds added tokens in text. It refers to them, so they must outlive it.
class AddedTokens {
 public:
  /// Makes it find `token` wherever a text has `spelling`.
  void add(std::string spelling, const AddedToken& token);

  /// Passes on the tokens, and the pieces of text between them, in order. Of the tokens that start at one place, the
  /// longest counts.
  void split(std::string_view text, const std::function<void(int32_t)>& on_token,
             const std::function<void(std::string_view)>& on_text) const;

 private:
  using BySpelling = std::map<std::string, const AddedToken*, std::less<>>;

  const BySpelling::value_type* longest_at_start(std::string_view text) const;
  bool touches_word(std::string_view text, size_t begin, size_t end) const;

  BySpelling tokens_;
  std::array<bool, kByteTokens> first_bytes_{};
  std::optional<Pattern> word_character_;  // It is compiled only if a token needs it.
};

}  // namespace fsdp::data
