#include "data/tokenizer/tokenizer.h"

#include <algorithm>
#include <utility>

#include "runtime/check.h"

namespace fsdp::data {
namespace {

/// A text is most likely to have a seam before this match: a space after anything visible, or white space or
/// punctuation after a letter or a number.
constexpr std::string_view kWordEnd = R"((?<=\S) |(?<=[\p{L}\p{N}])[\s\p{P}])";

}  // namespace

Tokenizer::Tokenizer(std::string_view json, std::string_view origin)
    : Tokenizer(parse_tokenizer_json(json, origin), origin) {}

Tokenizer::Tokenizer(TokenizerSpec spec, std::string_view origin)
    : spec_(std::move(spec)),
      words_(spec_),
      bpe_(spec_),
      word_end_(kWordEnd),
      is_bytes_(maps_bytes_to_themselves(spec_)) {
  const auto enter = [&](int32_t id, std::string_view spelling) {
    if (id >= size()) by_id_.resize(id + 1);
    by_id_[id] = entry_of(spelling);
  };
  for (const Token& token : spec_.vocabulary) {
    if (!token.bytes.empty()) enter(token.id, token.bytes);
  }
  for (const AddedToken& token : spec_.added) {
    const std::string spelling = words_.spelling_in_text(token);
    enter(token.id, spelling.empty() ? token.content : spelling);
    by_id_[token.id].added = &token;
    added_ids_[token.content] = token.id;
  }
  for (const int32_t id : spec_.prefix) require(id < size(), "{} starts texts with {}, which is no token", origin, id);
}

Tokenizer::Entry Tokenizer::entry_of(std::string_view spelling) const {
  if (const auto byte = fallback_byte(spelling); byte && spec_.decoder.byte_fallback) {
    return {std::string(1, static_cast<char>(*byte))};
  }
  const std::string& mark = spec_.decoder.space_mark;
  Entry entry;
  for (size_t at = 0; !mark.empty() && (at = spelling.find(mark)) != std::string_view::npos;) {
    entry.bytes.append(spelling.substr(0, at)) += ' ';
    entry.is_marked = true;
    spelling.remove_prefix(at + mark.size());
  }
  entry.bytes += spelling;
  return entry;
}

std::vector<int32_t> Tokenizer::encode(std::string_view text, Place place) const {
  require(is_bytes_ || find_invalid_utf8(text) == std::string_view::npos, "the text is not valid UTF-8");
  std::vector<int32_t> tokens;
  words_.cut(text, place,
             {.added_token = [&](int32_t id) { tokens.push_back(id); },
              .word = [&](std::string_view word) { bpe_.encode(word, tokens); }});
  return tokens;
}

std::string_view Tokenizer::decode(int32_t token) const {
  return token >= 0 && token < size() ? by_id_[token].bytes : std::string_view();
}

std::string Tokenizer::decode(std::span<const int32_t> tokens) const {
  using Strips = DecoderSpec::Strips;
  std::string text;
  bool is_first = true;
  for (const int32_t token : tokens) {
    if (decode(token).empty()) continue;
    if (spec_.decoder.joins_with_spaces && !is_first) text += ' ';
    text += decode(token);
    if (is_first && spec_.decoder.strips == Strips::kMarksOfFirstToken && by_id_[token].is_marked)
      std::erase(text, ' ');
    is_first = false;
  }
  if (spec_.decoder.strips == Strips::kFirstSpace && text.starts_with(' ')) text.erase(0, 1);
  return text;
}

std::optional<int32_t> Tokenizer::find_added(std::string_view spelling) const {
  const auto found = added_ids_.find(spelling);
  return found == added_ids_.end() ? std::nullopt : std::optional(found->second);
}

std::string_view Tokenizer::added_spelling(int32_t token) const {
  const AddedToken* added = token >= 0 && token < size() ? by_id_[token].added : nullptr;
  return added != nullptr ? added->content : std::string_view();
}

/// A seam of the patterns will do unless an added token spans it, normalization changes the characters beside it, or a
/// merge could reach across it. All that is local, so cutting its surroundings into BPE's parts both ways tells.
bool Tokenizer::can_cut(std::string_view left, std::string_view right, Place place) const {
  if (!words_.is_seam(std::string(left), std::string(right))) return false;
  using Parts = std::vector<std::variant<int32_t, std::string>>;
  const auto append_parts = [&](std::string_view text, Place its_place, Parts& parts) {
    const auto on_word = [&](std::string_view word) {
      if (spec_.ignore_merges)
        parts.emplace_back(std::string(std::exchange(word, {})));  // Then the whole word matters.
      while (!word.empty()) parts.emplace_back(std::string(bpe_.take_part(word)));
    };
    words_.cut(text, its_place, {[&](int32_t id) { parts.emplace_back(id); }, on_word});
  };
  Parts apart, together;
  append_parts(left, place, apart);
  append_parts(right, Place::kContinued, apart);
  append_parts({left.begin(), right.end()}, place, together);
  return apart == together;
}

size_t Tokenizer::next_cut(std::string_view text, size_t from) const {
  constexpr size_t kReach = 4 * kMaxAddedTokenBytes;  // No normal form shrinks a text by more than this factor.
  constexpr int kCloseTries = 64;                     // Later tries are far apart, which bounds the time to give up.
  Matcher matcher;
  size_t at = character_start(text, from);
  for (int tries = 1; const auto match = matcher.find(word_end_, text, at); ++tries) {
    const size_t cut = match->begin;
    const size_t begin = character_start(text, cut - std::min(cut, kReach)), end = character_start(text, cut + kReach);
    const Place place = begin == 0 ? Place::kStart : Place::kContinued;
    if (cut >= from && can_cut(text.substr(begin, cut - begin), text.substr(cut, end - cut), place)) return cut;
    at = tries < kCloseTries ? match->end : end;
  }
  return text.size();
}

}  // namespace fsdp::data
