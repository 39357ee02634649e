#include "data/tokenizer/added_tokens.h"

#include <algorithm>
#include <functional>

namespace fsdp::data {

AddedTokens::AddedTokens(const std::vector<Token>& tokens) {
  for (const Token& token : tokens) {
    ids_.emplace(token.bytes, token.id);
    std::vector<size_t>& sizes = sizes_by_first_byte_[static_cast<unsigned char>(token.bytes[0])];
    const auto place = std::ranges::lower_bound(sizes, token.bytes.size(), std::greater());
    if (place == sizes.end() || *place != token.bytes.size()) sizes.insert(place, token.bytes.size());
  }
}

std::optional<AddedTokens::Found> AddedTokens::find(std::string_view text) const {
  if (ids_.empty()) return {};
  for (size_t at = 0; at < text.size(); ++at) {
    for (const size_t size : sizes_by_first_byte_[static_cast<unsigned char>(text[at])]) {
      const auto found = ids_.find(text.substr(at, size));
      if (found != ids_.end()) return Found{at, at + found->first.size(), found->second};
    }
  }
  return {};
}

}  // namespace fsdp::data
