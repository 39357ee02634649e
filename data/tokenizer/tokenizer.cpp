#include "data/tokenizer/tokenizer.h"

#include <algorithm>

#include "data/tokenizer/unicode.h"
#include "runtime/check.h"
#include "runtime/hash.h"

namespace fsdp::data {
namespace {

/// Every accepted pattern ends a word before this match, and none looks behind or, from there, ahead: it is a space
/// after anything visible, or white space or punctuation after a letter or a number.
constexpr std::string_view kWordEnd = R"((?<=\S) |(?<=[\p{L}\p{N}])[\s\p{P}])";

bool maps_bytes_to_themselves(const TokenizerSpec& spec) {
  const auto is_itself = [](const Token& token) {
    return token.bytes.size() == 1 && static_cast<unsigned char>(token.bytes[0]) == token.id;
  };
  return !spec.nfc && spec.added.empty() && spec.added_normalized.empty() && spec.merges.empty() &&
         spec.prefix.empty() && spec.patterns.empty() && spec.vocabulary.size() == kByteTokens &&
         std::ranges::all_of(spec.vocabulary, is_itself);
}

/// Appends the added tokens in `text`, and passes what lies between them to `encode_rest`.
template <class EncodeRest>
void encode_around(const AddedTokens& added, std::string_view text, std::vector<int32_t>& tokens,
                   EncodeRest encode_rest) {
  while (const auto found = added.find(text)) {
    encode_rest(text.substr(0, found->begin));
    tokens.push_back(found->id);
    text.remove_prefix(found->end);
  }
  encode_rest(text);
}

}  // namespace

Tokenizer::Tokenizer(std::string_view json, std::string_view origin)
    : spec_(parse_tokenizer_json(json, origin)),
      key_(derive_key(0, json)),
      added_(spec_.added),
      added_normalized_(spec_.added_normalized),
      patterns_(spec_.patterns.begin(), spec_.patterns.end()),
      word_end_(kWordEnd),
      bpe_(spec_),
      is_bytes_(maps_bytes_to_themselves(spec_)) {
  for (const auto* tokens : {&spec_.vocabulary, &spec_.added, &spec_.added_normalized}) {
    for (const Token& token : *tokens) {
      if (token.id >= size()) bytes_of_.resize(token.id + 1);
      bytes_of_[token.id] = token.bytes;
    }
  }
  for (const int32_t id : spec_.prefix) require(id < size(), "{} starts texts with {}, which is no token", origin, id);
}

std::vector<int32_t> Tokenizer::encode(std::string_view text) const {
  require(is_bytes_ || find_invalid_utf8(text) == std::string_view::npos, "the text is not valid UTF-8");
  std::vector<int32_t> tokens;
  std::vector<Matcher> splitters(patterns_.begin(), patterns_.end());
  encode_around(added_, text, tokens, [&](std::string_view raw) {
    const std::string normal = spec_.nfc ? to_nfc(raw) : "";
    encode_around(added_normalized_, spec_.nfc ? normal : raw, tokens,
                  [&](std::string_view rest) { encode_words(rest, splitters, tokens); });
  });
  return tokens;
}

void Tokenizer::encode_words(std::string_view text, std::span<Matcher> splitters, std::vector<int32_t>& tokens) const {
  if (text.empty()) return;
  if (splitters.empty()) return bpe_.encode(text, tokens);
  for (size_t at = 0; at < text.size();) {
    const auto match = splitters.front().find(text, at).value_or(Matcher::Match{text.size(), text.size()});
    encode_words(text.substr(at, match.begin - at), splitters.subspan(1), tokens);
    encode_words(text.substr(match.begin, match.end - match.begin), splitters.subspan(1), tokens);
    at = match.end;
  }
}

std::string_view Tokenizer::decode(int32_t token) const { return token >= 0 && token < size() ? bytes_of_[token] : ""; }

std::optional<int32_t> Tokenizer::find_added(std::string_view spelling) const {
  for (const AddedTokens* added : {&added_, &added_normalized_}) {
    const auto found = added->find(spelling);
    if (found && found->end - found->begin == spelling.size()) return found->id;
  }
  return {};
}

/// A word's end will do unless an added token spans it, or normalization changes the characters beside it. Both are
/// local, so encoding its surroundings both ways tells.
size_t Tokenizer::next_cut(std::string_view text, size_t from) const {
  constexpr size_t kReach = 4 * kMaxAddedTokenBytes;  // Normalization shrinks no text by more than this factor.
  Matcher word_ends(word_end_);
  for (auto match = word_ends.find(text, character_start(text, from)); match;
       match = word_ends.find(text, match->end)) {
    const size_t cut = match->begin;
    if (cut < from) continue;
    const size_t begin = character_start(text, cut - std::min(cut, kReach));
    const size_t end = character_start(text, cut + kReach);
    std::vector<int32_t> apart = encode(text.substr(begin, cut - begin));
    for (const int32_t token : encode(text.substr(cut, end - cut))) apart.push_back(token);
    if (apart == encode(text.substr(begin, end - begin))) return cut;
  }
  return text.size();
}

}  // namespace fsdp::data
