#include "data/records/cell.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

#include "data/lower_case.h"
#include "data/tokenizer/unicode.h"
#include "fsdp/core/format.h"
#include "runtime/check.h"

namespace fsdp::data {
namespace {

/// Moves the escape that follows a backslash from `python` to `json`. One that JSON lacks is left for it to refuse.
void translate_escape(std::string_view& python, std::string& json) {
  const char letter = python.front();
  python.remove_prefix(1);
  const std::string_view digits = python.substr(0, 8);
  uint32_t code = 0;
  if (letter == 'U' && std::from_chars(digits.begin(), digits.end(), code, 16).ptr == digits.end() && code > 0xFFFF &&
      code <= 0x10FFFF) {
    append_character(json, code);
    python.remove_prefix(digits.size());
  } else {
    json += letter == '\'' ? "'" : letter == 'x' ? "\\u00" : std::string{'\\', letter};
  }
}

/// Respells Python's repr of lists, tuples, dictionaries, strings and numbers, which pandas writes into CSV files.
std::string python_to_json(std::string_view python) {
  using Word = std::pair<std::string_view, std::string_view>;
  static constexpr std::array<Word, 5> kWords{
      {{"True", "true"}, {"False", "false"}, {"None", "null"}, {"(", "["}, {")", "]"}}};
  std::string json;
  char open_quote = 0;  // It is 0 between strings.
  while (!python.empty()) {
    const auto* word = std::ranges::find_if(kWords, [&](const Word& each) { return python.starts_with(each.first); });
    if (open_quote == 0 && word != kWords.end()) {
      json += word->second;
      python.remove_prefix(word->first.size());
      continue;
    }
    const char next = python.front();
    python.remove_prefix(1);
    if (open_quote != 0 ? next == open_quote : next == '\'' || next == '"') {
      open_quote = open_quote != 0 ? '\0' : next;
      json += '"';
    } else if (next == '\\' && !python.empty()) {
      translate_escape(python, json);
    } else {
      json += next == '"' ? "\\\"" : std::string(1, next);
    }
  }
  return json;
}

OrderedJson parse_json_or_python(std::string_view text, std::string_view name) {
  try {
    return parse_ordered_json(text, name);
  } catch (const Error& not_json) {
    try {
      return parse_ordered_json(python_to_json(text), name);
    } catch (const Error&) {
      fail(
          "{}. It is {}. Write the cell with json.dumps. NumPy prints arrays without commas, and spreadsheets cut long "
          "cells short, so neither can be read back",
          not_json.what(), quote(text));
    }
  }
}

}  // namespace

bool is_empty(const OrderedJson& cell) {
  if (!cell.is_string()) return cell.empty();
  return cell.get_ref<const std::string&>().find_first_not_of(" \t") == std::string::npos;
}

bool is_blank(const OrderedJson& cell) {
  if (!cell.is_string()) return cell.empty();
  const std::string_view text = strip_both(cell.get_ref<const std::string&>());
  return text.empty() || text == "[]" || text == "{}";
}

std::optional<std::string> text_of(const OrderedJson& cell) {
  if (cell.is_string()) return cell.get<std::string>();
  // A whole number that is too large for 64 bits is parsed as a float, and has lost digits.
  constexpr double kMostExact = 1e15;
  const bool exact = cell.is_number_integer() || (cell.is_number_float() && std::abs(cell.get<double>()) < kMostExact);
  return exact ? std::optional(cell.dump()) : std::nullopt;
}

bool is_within(const OrderedJson& cell, std::string_view text) {
  const std::optional<std::string> words = text_of(cell);
  return words && text.find(strip_both(*words)) != std::string_view::npos;
}

std::optional<double> number_of(const OrderedJson& cell) {
  if (cell.is_number()) return cell.get<double>();
  if (cell.is_boolean()) return cell.get<bool>() ? 1 : 0;
  if (!cell.is_string()) return {};
  const std::string text = lower_case(std::string(strip_both(cell.get_ref<const std::string&>())));
  if (text == "true" || text == "false") return text == "true" ? 1 : 0;
  double number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() && end == text.data() + text.size() ? std::optional(number) : std::nullopt;
}

OrderedJson unpack(const OrderedJson& cell, std::string_view name) {
  if (cell.is_structured()) return cell;
  const std::string text = cell.is_string() ? cell.get<std::string>() : cell.dump();
  const std::string_view bare = strip_both(text);
  require(bare.starts_with('[') || bare.starts_with('{'), "{} is not a list or an object: it is {}. Make it one", name,
          quote(text));
  return parse_json_or_python(bare, name);
}

OrderedJson for_template(const OrderedJson& value, bool keep_nulls) {
  if (value.is_array()) {
    OrderedJson items = OrderedJson::array();
    for (const OrderedJson& item : value) items.push_back(for_template(item, keep_nulls));
    return items;
  }
  if (!value.is_object()) return value;
  OrderedJson::object_t members;
  members.reserve(std::min(value.size(), kMaxTemplateKeys));
  for (const auto& [key, member] : value.get_ref<const OrderedJson::object_t&>()) {
    if (member.is_null() && !keep_nulls) continue;
    require(members.size() < kMaxTemplateKeys,
            "an object in the chat has more than the limit of {} keys. Write it as a string, or remove the record",
            kMaxTemplateKeys);
    members.emplace_back(key, for_template(member, keep_nulls));
  }
  return members;
}

}  // namespace fsdp::data
