#include "data/tokenizer/added_tokens.h"

#include <algorithm>

namespace fsdp::data {
namespace {

std::string_view last_character(std::string_view text) {
  return text.empty() ? text : text.substr(character_start(text, text.size() - 1));
}

size_t white_space_at_start(std::string_view text) {
  size_t size = 0;
  for (std::string_view rest = text; !rest.empty() && is_white_space(take_character(rest));) {
    size = text.size() - rest.size();
  }
  return size;
}

std::string_view without_white_space_at_end(std::string_view text) {
  while (const size_t size = white_space_at_start(last_character(text))) text.remove_suffix(size);
  return text;
}

}  // namespace

void AddedTokens::add(std::string spelling, const AddedToken& token) {
  if (spelling.empty()) return;
  first_bytes_[static_cast<unsigned char>(spelling[0])] = true;
  tokens_[std::move(spelling)] = &token;
  if (token.single_word && !word_character_) word_character_.emplace(R"(\A[\w\u200c\u200d])");
}

/// Whatever the text starts with sorts before it, and is also a start of the last spelling that does so.
const AddedTokens::BySpelling::value_type* AddedTokens::longest_at_start(std::string_view text) const {
  while (!text.empty()) {
    auto found = tokens_.upper_bound(text);
    if (found == tokens_.begin()) break;
    --found;
    if (text.starts_with(found->first)) return &*found;
    text = {text.begin(), std::ranges::mismatch(text, found->first).in1};
  }
  return nullptr;
}

bool AddedTokens::touches_word(std::string_view text, size_t begin, size_t end) const {
  Matcher matcher;
  return word_character_ && (matcher.find(*word_character_, last_character(text.substr(0, begin)), 0) ||
                             matcher.find(*word_character_, text.substr(end), 0));
}

/// As in the library, the search goes on from the end of a token's spelling, even within white space that it takes in.
void AddedTokens::split(std::string_view text, const std::function<void(int32_t)>& on_token,
                        const std::function<void(std::string_view)>& on_text) const {
  size_t done = 0;
  for (size_t at = 0; at < text.size();) {
    const auto* found =
        first_bytes_[static_cast<unsigned char>(text[at])] ? longest_at_start(text.substr(at)) : nullptr;
    const size_t begin = at;
    at += found != nullptr ? found->first.size() : 1;
    if (found == nullptr) continue;
    const AddedToken& token = *found->second;
    if (token.single_word && touches_word(text, begin, at)) continue;

    std::string_view before = text.substr(done, begin - std::min(begin, done));
    if (token.lstrip) before = without_white_space_at_end(before);
    if (!before.empty()) on_text(before);
    on_token(token.id);
    done = token.rstrip ? std::max(at, done) : at;
    if (token.rstrip) done += white_space_at_start(text.substr(done));
  }
  if (done < text.size()) on_text(text.substr(done));
}

}  // namespace fsdp::data
