#pragma once

#include <string>
#include <string_view>

namespace fsdp::data {

/// Returns the offset of the first byte that is not part of a UTF-8 character, or npos. The other functions need valid
/// text.
size_t find_invalid_utf8(std::string_view text);

/// Returns the start of the character that holds the byte at `offset`, or the end of the text if that is past it.
size_t character_start(std::string_view text, size_t offset);

/// Removes the first character, and returns it.
char32_t take_character(std::string_view& text);
void append_character(std::string& text, char32_t character);

enum class NormalForm { kNfc, kNfd, kNfkc, kNfkd };
std::string to_normal_form(std::string_view text, NormalForm form);

/// Returns whether the character has Unicode's White_Space property.
bool is_white_space(char32_t character);

/// These remove the white space at one end, as Python's str.lstrip and str.rstrip define it.
std::string_view strip_left(std::string_view text);
std::string_view strip_right(std::string_view text);
inline std::string_view strip_both(std::string_view text) { return strip_left(strip_right(text)); }

}  // namespace fsdp::data
