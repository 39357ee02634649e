// Python's operations on strings. Lengths and indices count code points, and results keep the origins of their parts.
#pragma once

#include "data/chat/jinja/value.h"

namespace fsdp::data::jinja {

size_t count_characters(std::string_view text);
/// Returns the offset at which the character with that index starts, or the text's size if there is none.
size_t character_offset(std::string_view text, size_t index);
/// Returns the offset of each character, and then the text's size.
std::vector<uint32_t> character_offsets(std::string_view text);

/// These take linear time, unlike std::string's, and return npos if there is no such part.
size_t find_first(std::string_view text, std::string_view part, size_t from = 0);
size_t find_last(std::string_view text, std::string_view part);

enum class Ends : uint8_t { kLeft, kRight, kBoth };
/// Removes any of `characters` from the ends, or white space if they are absent.
Text strip(const Text& text, const Value& characters, Ends ends);

/// Cuts at `separator`, or at runs of white space if it is absent. A negative `most` puts no limit on the cuts.
List split(const Text& text, const Value& separator, int64_t most, bool from_right, Budget& budget);
List split_lines(const Text& text, bool keep_ends, Budget& budget);
Text replace(const Text& text, std::string_view old_part, const Text& new_part, int64_t most, Budget& budget);
Text repeat(const Text& text, int64_t times, Budget& budget);
/// Puts copies of the character `fill` around the text.
Text pad(const Text& text, size_t left, size_t right, std::string_view fill);

enum class Case : uint8_t {
  kUpper,
  kLower,
  kCapitalized,
  kTitle,        // As str.title does it, a word starts after any character that has no case.
  kSpacedTitle,  // As the `title` filter does it, a word starts after white space, a hyphen or an opening bracket.
};
Text change_case(const Text& text, Case wanted, Budget& budget);

/// Returns the text as markup, with HTML's special characters escaped unless it is markup already.
Text escape_html(const Text& text);

/// Evaluates `pattern % arguments`.
Text format_with_percent(const Text& pattern, const Value& arguments, Budget& budget);
/// Evaluates pattern.format(...).
Text format_with_braces(const Text& pattern, Call& call);

}  // namespace fsdp::data::jinja
