#pragma once

#include <array>
#include <optional>
#include <unordered_map>

#include "data/tokenizer/spec.h"

namespace fsdp::data {

/// Finds the tokens, such as <|endoftext|>, that stand whole wherever a text spells them. It refers to their strings.
class AddedTokens {
 public:
  explicit AddedTokens(const std::vector<Token>& tokens);

  struct Found {
    size_t begin, end;
    int32_t id;
  };
  /// Returns the leftmost added token, and the longest of those that start there.
  std::optional<Found> find(std::string_view text) const;

 private:
  std::unordered_map<std::string_view, int32_t> ids_;
  std::array<std::vector<size_t>, kByteTokens> sizes_by_first_byte_;  // Each list is in descending order.
};

}  // namespace fsdp::data
