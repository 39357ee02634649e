#include "data/chat/jinja/strings.h"

#include <unicode/ucasemap.h>
#include <unicode/uchar.h>

#include <algorithm>
#include <cstring>

#include "data/tokenizer/unicode.h"
#include "runtime/check.h"

namespace fsdp::data::jinja {
namespace {

constexpr size_t kNowhere = std::string_view::npos;
/// A short string takes about as much memory as this many steps pay for.
constexpr size_t kStepsPerPiece = 5;

bool starts_character(char byte) { return (byte & 0xC0) != 0x80; }

std::string reversed_bytes(std::string_view text) { return {text.rbegin(), text.rend()}; }

std::string_view first_character(std::string_view text) { return text.substr(0, character_offset(text, 1)); }

bool is_white(std::string_view character) { return strip_left(character).empty(); }

void add_piece(List& pieces, const Text& text, std::string_view piece, Budget& budget) {
  check_item_count(pieces.items.size() + 1);
  budget.spend(kStepsPerPiece);
  pieces.items.emplace_back(text.substr(piece));
}

/// Returns the length of the word at one end of a text that has no white space at that end.
size_t word_length(std::string_view text, bool from_right) {
  std::string_view rest = text;
  while (!rest.empty()) {
    const std::string_view next =
        from_right ? rest.substr(character_start(rest, rest.size() - 1)) : first_character(rest);
    if (is_white(next)) break;
    from_right ? rest.remove_suffix(next.size()) : rest.remove_prefix(next.size());
  }
  return text.size() - rest.size();
}

/// Applies one of ICU's full case mappings, which are Python's too. None makes a text more than three times as long.
std::string map_case(std::string_view text, decltype(ucasemap_utf8ToUpper)* convert) {
  UErrorCode status = U_ZERO_ERROR;
  const std::unique_ptr<UCaseMap, void (*)(UCaseMap*)> map(ucasemap_open("", 0, &status), ucasemap_close);
  std::string mapped(3 * text.size() + 1, '\0');
  const int32_t size = convert(map.get(), mapped.data(), static_cast<int32_t>(mapped.size()), text.data(),
                               static_cast<int32_t>(text.size()), &status);
  if (U_FAILURE(status)) fail("cannot change the case of a text: {}", u_errorName(status));
  mapped.resize(size);
  return mapped;
}

std::string to_upper(std::string_view text) { return map_case(text, ucasemap_utf8ToUpper); }
std::string to_lower(std::string_view text) { return map_case(text, ucasemap_utf8ToLower); }

/// A character that becomes several in upper case, such as ß, keeps only the first of them so.
std::string to_title(std::string_view character) {
  const std::string upper = to_upper(character);
  const std::string_view first = first_character(upper);
  if (first.size() < upper.size()) return std::string(first) + to_lower(upper.substr(first.size()));
  std::string title;
  append_character(title, u_totitle(static_cast<UChar32>(take_character(character))));
  return title;
}

bool word_starts_after(std::string_view character, Case wanted) {
  if (wanted == Case::kCapitalized) return false;
  if (wanted == Case::kSpacedTitle) return is_white(character) || character.find_first_of("-({[<") == 0;
  return u_hasBinaryProperty(static_cast<UChar32>(take_character(character)), UCHAR_CASED) == 0;
}

}  // namespace

size_t count_characters(std::string_view text) { return std::ranges::count_if(text, starts_character); }

size_t character_offset(std::string_view text, size_t index) {
  for (size_t at = 0; at < text.size(); ++at) {
    if ((at == 0 || starts_character(text[at])) && index-- == 0) return at;
  }
  return text.size();
}

std::vector<uint32_t> character_offsets(std::string_view text) {
  std::vector<uint32_t> offsets;
  offsets.reserve(text.size() + 1);
  for (uint32_t at = 0; at <= text.size(); ++at) {
    if (at == text.size() || starts_character(text[at])) offsets.push_back(at);
  }
  return offsets;
}

size_t find_first(std::string_view text, std::string_view part, size_t from) {
  if (from > text.size() || part.size() > text.size() - from) return kNowhere;
  if (part.empty()) return from;
  const void* found = memmem(text.data() + from, text.size() - from, part.data(), part.size());
  return found == nullptr ? kNowhere : static_cast<size_t>(static_cast<const char*>(found) - text.data());
}

size_t find_last(std::string_view text, std::string_view part) {
  const size_t found = find_first(reversed_bytes(text), reversed_bytes(part));
  return found == kNowhere ? kNowhere : text.size() - found - part.size();
}

Text strip(const Text& text, const Value& characters, Ends ends) {
  std::string_view kept = text.view();
  if (characters.is_absent()) {
    if (ends != Ends::kRight) kept = strip_left(kept);
    return text.substr(ends != Ends::kLeft ? strip_right(kept) : kept);
  }
  std::u32string set;
  for (std::string_view rest = characters.text().view(); !rest.empty();) set += take_character(rest);
  std::ranges::sort(set);
  while (ends != Ends::kRight && !kept.empty()) {
    std::string_view rest = kept;
    if (!std::ranges::binary_search(set, take_character(rest))) break;
    kept = rest;
  }
  while (ends != Ends::kLeft && !kept.empty()) {
    const size_t start = character_start(kept, kept.size() - 1);
    if (std::string_view last = kept.substr(start); !std::ranges::binary_search(set, take_character(last))) break;
    kept = kept.substr(0, start);
  }
  return text.substr(kept);
}

List split(const Text& text, const Value& separator, int64_t most, bool from_right, Budget& budget) {
  const bool at_spaces = separator.is_absent();
  const std::string_view cut = at_spaces ? "" : separator.text().view();
  require(at_spaces || !cut.empty(), "a string cannot be split at an empty separator");
  // A search from the right is a search of the reversed bytes.
  const std::string haystack = from_right ? reversed_bytes(text.view()) : "";
  const std::string needle = from_right ? reversed_bytes(cut) : "";
  List pieces;
  for (std::string_view rest = text.view();; --most) {
    if (at_spaces) rest = from_right ? strip_right(rest) : strip_left(rest);
    if (at_spaces && rest.empty()) break;
    size_t length = kNowhere;
    if (most != 0 && at_spaces) {
      length = word_length(rest, from_right);
    } else if (most != 0) {
      length = from_right ? find_first(std::string_view(haystack).substr(text.size() - rest.size()), needle)
                          : find_first(rest, cut);
    }
    if (length == kNowhere) {
      add_piece(pieces, text, rest, budget);
      break;
    }
    add_piece(pieces, text, rest.substr(from_right ? rest.size() - length : 0, length), budget);
    from_right ? rest.remove_suffix(length + cut.size()) : rest.remove_prefix(length + cut.size());
    most = std::max<int64_t>(most, -1);
  }
  if (from_right) std::ranges::reverse(pieces.items);
  return pieces;
}

List split_lines(const Text& text, bool keep_ends, Budget& budget) {
  constexpr std::u32string_view kLineEnds = U"\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029";
  List lines;
  std::string_view line = text.view();
  for (std::string_view rest = line; !rest.empty();) {
    const size_t length = line.size() - rest.size();
    const char32_t character = take_character(rest);
    if (kLineEnds.find(character) == kNowhere) continue;
    if (character == '\r' && rest.starts_with('\n')) rest.remove_prefix(1);
    add_piece(lines, text, line.substr(0, keep_ends ? line.size() - rest.size() : length), budget);
    line = rest;
  }
  if (!line.empty()) add_piece(lines, text, line, budget);
  return lines;
}

Text replace(const Text& text, std::string_view old_part, const Text& new_part, int64_t most, Budget& budget) {
  Text result;
  size_t done = 0;
  size_t from = 0;
  for (int64_t count = 0; count != most; ++count) {
    const size_t found = find_first(text.view(), old_part, from);
    if (found == kNowhere) break;
    budget.spend_on_copy(new_part.footprint());
    result.append(text, done, found);
    result.append(new_part);
    from = done = found + old_part.size();
    if (old_part.empty()) from += std::max<size_t>(1, first_character(text.view().substr(from)).size());
  }
  result.append(text, done, text.size());
  return result;
}

Text repeat(const Text& text, int64_t times, Budget& budget) {
  Text result;
  result.is_markup = text.is_markup;
  for (int64_t i = 0; i < times && text.size() > 0; ++i) {
    budget.spend_on_copy(text.footprint());
    result.append(text);
  }
  return result;
}

Text pad(const Text& text, size_t left, size_t right, std::string_view fill) {
  require(count_characters(fill) == 1, "a string can be padded only with a single character");
  check_text_size(std::max(left, right));
  Text result;
  for (size_t i = 0; i < left; ++i) result.append(fill);
  result.append(text);
  for (size_t i = 0; i < right; ++i) result.append(fill);
  return result;
}

Text change_case(const Text& text, Case wanted, Budget& budget) {
  bool starts_word = true;
  Text result;
  result.is_markup = text.is_markup && wanted != Case::kSpacedTitle;
  result.append_converted(text, [&](std::string_view rest) {
    budget.spend(kStepsPerPiece + rest.size() / 2);
    if (wanted == Case::kUpper || wanted == Case::kLower) return (wanted == Case::kUpper ? to_upper : to_lower)(rest);
    std::string changed;
    while (!rest.empty()) {
      budget.spend(2 * kStepsPerPiece);
      const std::string_view first = first_character(rest);
      const bool capital = starts_word;
      size_t length = 0;
      do {
        const std::string_view character = first_character(rest.substr(length));
        starts_word = word_starts_after(character, wanted);
        length += character.size();
      } while (!starts_word && length < rest.size());
      // The word is put in lower case as a whole, since the form of a sigma depends on its neighbours.
      std::string word = to_lower(rest.substr(0, length));
      if (capital) word.replace(0, to_lower(first).size(), (wanted == Case::kSpacedTitle ? to_upper : to_title)(first));
      changed += word;
      rest.remove_prefix(length);
    }
    return changed;
  });
  return result;
}

Text escape_html(const Text& text) {
  if (text.is_markup) return text;
  Text result;
  result.is_markup = true;
  result.append_converted(text, [](std::string_view run) {
    std::string escaped;
    for (const char byte : run) {
      switch (byte) {
        case '&': escaped += "&amp;"; break;
        case '<': escaped += "&lt;"; break;
        case '>': escaped += "&gt;"; break;
        case '"': escaped += "&#34;"; break;
        case '\'': escaped += "&#39;"; break;
        default: escaped += byte;
      }
    }
    return escaped;
  });
  return result;
}

}  // namespace fsdp::data::jinja
