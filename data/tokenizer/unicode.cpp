#include "data/tokenizer/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <memory>

#include "runtime/check.h"

namespace fsdp::data {
namespace {

const utf8proc_uint8_t* bytes_of(std::string_view text) {
  return reinterpret_cast<const utf8proc_uint8_t*>(text.data());
}

bool is_ascii(char byte) { return static_cast<unsigned char>(byte) < 0x80; }

bool is_space(char32_t character) {
  const utf8proc_property_t& found = *utf8proc_get_property(static_cast<utf8proc_int32_t>(character));
  return found.category == UTF8PROC_CATEGORY_ZS || found.bidi_class == UTF8PROC_BIDI_CLASS_WS ||
         found.bidi_class == UTF8PROC_BIDI_CLASS_B || found.bidi_class == UTF8PROC_BIDI_CLASS_S;
}

void append_normal_form(std::string& to, std::string_view text, NormalForm form) {
  // utf8proc sorts marks by swapping neighbours, which takes quadratic time.
  constexpr int kMaxMarks = 1024;
  int marks = 0;
  for (std::string_view rest = text; !rest.empty();) {
    const auto character = static_cast<utf8proc_int32_t>(take_character(rest));
    const utf8proc_category_t category = utf8proc_category(character);
    marks = category == UTF8PROC_CATEGORY_MN || category == UTF8PROC_CATEGORY_MC ? marks + 1 : 0;
    require(marks <= kMaxMarks, "a character has more than {} combining marks. Remove it", kMaxMarks);
  }
  const bool composes = form == NormalForm::kNfc || form == NormalForm::kNfkc;
  const bool compatible = form == NormalForm::kNfkc || form == NormalForm::kNfkd;
  const int options =
      UTF8PROC_STABLE | (composes ? UTF8PROC_COMPOSE : UTF8PROC_DECOMPOSE) | (compatible ? UTF8PROC_COMPAT : 0);
  utf8proc_uint8_t* normal = nullptr;
  const utf8proc_ssize_t size =
      utf8proc_map(bytes_of(text), std::ssize(text), &normal, static_cast<utf8proc_option_t>(options));
  const std::unique_ptr<void, void (*)(void*)> owner(normal, std::free);
  if (size < 0) fail("cannot normalize text: {}", utf8proc_errmsg(size));
  to.append(reinterpret_cast<const char*>(normal), size);
}

}  // namespace

size_t find_invalid_utf8(std::string_view text) {
  for (size_t at = 0; at < text.size();) {
    utf8proc_int32_t character = 0;
    const std::string_view rest = text.substr(at);
    const utf8proc_ssize_t size =
        is_ascii(rest[0]) ? 1 : utf8proc_iterate(bytes_of(rest), std::ssize(rest), &character);
    if (size < 0) return at;
    at += size;
  }
  return std::string_view::npos;
}

size_t character_start(std::string_view text, size_t offset) {
  if (offset >= text.size()) return text.size();
  while (offset > 0 && (text[offset] & 0xC0) == 0x80) --offset;
  return offset;
}

char32_t take_character(std::string_view& text) {
  utf8proc_int32_t character = 0;
  const utf8proc_ssize_t size = utf8proc_iterate(bytes_of(text), std::ssize(text), &character);
  require(size > 0, "the text is not valid UTF-8");
  text.remove_prefix(size);
  return static_cast<char32_t>(character);
}

void append_character(std::string& text, char32_t character) {
  std::array<utf8proc_uint8_t, 4> bytes{};
  const utf8proc_ssize_t size = utf8proc_encode_char(static_cast<utf8proc_int32_t>(character), bytes.data());
  text.append(bytes.begin(), bytes.begin() + size);
}

/// An ASCII character never combines with what precedes it, so only the other runs need work, each with the one
/// character before it.
std::string to_normal_form(std::string_view text, NormalForm form) {
  std::string normal;
  normal.reserve(text.size());
  while (true) {
    const auto* first = std::ranges::find_if_not(text, is_ascii);
    if (first == text.end()) return normal.append(text);
    const auto* last = std::find_if(first, text.end(), is_ascii);
    if (first != text.begin()) --first;
    normal.append(text.begin(), first);
    append_normal_form(normal, {first, last}, form);
    text = {last, text.end()};
  }
}

bool is_white_space(char32_t character) {
  return is_space(character) && (character < 0x1C || character > 0x1F);  // Python alone counts these separators.
}

std::string_view strip_left(std::string_view text) {
  for (std::string_view rest = text; !rest.empty() && is_space(take_character(rest));) text = rest;
  return text;
}

std::string_view strip_right(std::string_view text) {
  while (!text.empty()) {
    const size_t start = character_start(text, text.size() - 1);
    if (std::string_view last = text.substr(start); !is_space(take_character(last))) break;
    text = text.substr(0, start);
  }
  return text;
}

}  // namespace fsdp::data
