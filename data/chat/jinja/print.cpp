#include "data/chat/jinja/print.h"

#include <unicode/uchar.h>

#include <algorithm>
#include <cmath>

#include "data/chat/jinja/operators.h"
#include "data/tokenizer/unicode.h"
#include "runtime/check.h"

namespace fsdp::data::jinja {
namespace {

/// fmt gives the shortest digits that read back as the number, and turns to an exponent where Python does.
std::string float_repr(double number) {
  if (std::isnan(number)) return "nan";
  std::string digits = fmt::format("{}", number);
  return digits.find_first_not_of("-0123456789") == std::string::npos ? digits + ".0" : digits;
}

bool is_printable(char32_t character) {
  return character == ' ' || (U_GET_GC_MASK(static_cast<UChar32>(character)) & (U_GC_C_MASK | U_GC_Z_MASK)) == 0;
}

std::string escape_for_repr(std::string_view rest, char delimiter) {
  std::string escaped;
  while (!rest.empty()) {
    const char32_t character = take_character(rest);
    const auto code = static_cast<uint32_t>(character);
    if (character == '\\' || character == static_cast<char32_t>(delimiter)) {
      escaped += {'\\', static_cast<char>(character)};
    } else if (const size_t named = std::u32string_view(U"\n\r\t").find(character); named != std::string::npos) {
      escaped += {'\\', "nrt"[named]};
    } else if (is_printable(character)) {
      append_character(escaped, character);
    } else if (code <= 0xFF) {
      escaped += fmt::format("\\x{:02x}", code);
    } else {
      escaped += code <= 0xFFFF ? fmt::format("\\u{:04x}", code) : fmt::format("\\U{:08x}", code);
    }
  }
  return escaped;
}

std::string escape_for_json(std::string_view rest, bool ensure_ascii) {
  std::string escaped;
  escaped.reserve(rest.size());
  while (!rest.empty()) {
    const auto byte = static_cast<unsigned char>(rest[0]);
    if (byte >= ' ' && byte != '"' && byte != '\\' && (byte < 0x7F || !ensure_ascii)) {
      escaped += rest[0];
      rest.remove_prefix(1);
      continue;
    }
    const char32_t character = take_character(rest);
    const auto code = static_cast<uint32_t>(character);
    if (const size_t named = std::u32string_view(U"\"\\\n\r\t\b\f").find(character); named != std::string::npos) {
      escaped += {'\\', "\"\\nrtbf"[named]};
    } else if (code <= 0xFFFF) {
      escaped += fmt::format("\\u{:04x}", code);
    } else {
      escaped += fmt::format("\\u{:04x}\\u{:04x}", 0xD7C0 + (code >> 10), 0xDC00 + (code & 0x3FF));
    }
  }
  return escaped;
}

void write_string_repr(const Text& text, Text& out, Budget& budget) {
  budget.spend(text.footprint() / 2);
  const auto has = [&](char mark) { return text.view().find(mark) != std::string_view::npos; };
  const std::string_view delimiter = has('\'') && !has('"') ? "\"" : "'";
  if (text.is_markup) out.append("Markup(");
  out.append(delimiter);
  out.append_converted(text, [&](std::string_view run) { return escape_for_repr(run, delimiter[0]); });
  out.append(delimiter);
  if (text.is_markup) out.append(")");
}

void write_repr(const Value& value, Text& out, Budget& budget) {
  budget.spend(2);
  const auto write = [&](std::string_view bytes) { out.append(bytes, value.origin()); };
  if (const auto* text = value.get<Text>()) return write_string_repr(*text, out, budget);
  if (value.is_absent()) return write(value.is<None>() ? "None" : "Undefined");
  if (value.is<bool>()) return write(value.truth() ? "True" : "False");
  if (value.is<int64_t>()) return write(std::to_string(value.integer()));
  if (value.is<double>()) return write(float_repr(value.number()));
  if (const auto* dict = value.get<Dict>()) {
    write("{");
    for (const Dict::Entry& entry : dict->entries()) {
      if (&entry != dict->entries().data()) write(", ");
      write_repr(entry.first, out, budget);
      write(": ");
      write_repr(entry.second, out, budget);
    }
    return write("}");
  }
  const auto* list = value.get<List>();
  const bool is_tuple = list != nullptr && list->kind == List::Kind::kTuple;
  if (!is_tuple && (list == nullptr || list->kind != List::Kind::kList)) {
    fail("printing {} is not supported", value.describe());
  }
  write(is_tuple ? "(" : "[");
  for (const Value& item : list->items) {
    if (&item != list->items.data()) write(", ");
    write_repr(item, out, budget);
  }
  write(!is_tuple ? "]" : list->items.size() == 1 ? ",)" : ")");
}

class JsonWriter {
 public:
  JsonWriter(const JsonStyle& style, Text& out, Budget& budget) : style_(style), out_(out), budget_(budget) {}

  void write(const Value& value, int level) {
    budget_.spend(2);
    if (const auto* text = value.get<Text>()) return write_string(*text);
    if (const auto* dict = value.get<Dict>()) return write_object(*dict, value.origin(), level);
    const auto* list = value.get<List>();
    if (list == nullptr || (list->kind != List::Kind::kList && list->kind != List::Kind::kTuple)) {
      return out_.append(spell_scalar(value), value.origin());
    }
    write_items(list->items, "[]", value.origin(), level, [&](const Value& item) { write(item, level + 1); });
  }

 private:
  static std::string spell_scalar(const Value& value) {
    if (value.is<None>()) return "null";
    if (value.is<bool>()) return value.truth() ? "true" : "false";
    if (value.is<int64_t>()) return std::to_string(value.integer());
    if (!value.is<double>()) fail("{} cannot be written as JSON", value.describe());
    const double number = value.number();
    if (std::isinf(number)) return number > 0 ? "Infinity" : "-Infinity";
    return std::isnan(number) ? "NaN" : float_repr(number);
  }

  void write_string(const Text& text) {
    budget_.spend(text.footprint() / 4);
    out_.append("\"");
    out_.append_converted(text, [&](std::string_view run) { return escape_for_json(run, style_.ensure_ascii); });
    out_.append("\"");
  }

  void write_object(const Dict& dict, Origin origin, int level) {
    std::vector<Dict::Entry> sorted;
    if (style_.sort_keys) {
      for (const size_t i : sorted_order(iterate(Value(dict), budget_).get<List>()->items, false, budget_)) {
        sorted.push_back(dict.entries()[i]);
      }
    }
    write_items(style_.sort_keys ? sorted : dict.entries(), "{}", origin, level, [&](const Dict::Entry& entry) {
      const auto& [key, value] = entry;
      key.is<Text>() ? write_string(key.text()) : write_string(Text(spell_scalar(key), origin));
      write_layout(style_.key_separator, origin);
      write(value, level + 1);
    });
  }

  template <class Item, class WriteItem>
  void write_items(const std::vector<Item>& items, std::string_view brackets, Origin origin, int level,
                   const WriteItem& write_item) {
    out_.append(brackets.substr(0, 1), origin);
    for (const Item& item : items) {
      if (&item != items.data()) write_layout(style_.item_separator, origin);
      start_line(level + 1, origin);
      write_item(item);
    }
    if (!items.empty()) start_line(level, origin);
    out_.append(brackets.substr(1), origin);
  }

  void start_line(int level, Origin origin) {
    if (!style_.indent) return;
    out_.append("\n", origin);
    for (int i = 0; i < level; ++i) write_layout(*style_.indent, origin);
  }

  void write_layout(std::string_view bytes, Origin origin) {
    budget_.spend_on_copy(bytes.size());
    out_.append(bytes, origin);
  }

  const JsonStyle& style_;
  Text& out_;
  Budget& budget_;
};

}  // namespace

void print(const Value& value, Text& out, Budget& budget) {
  if (const auto* text = value.get<Text>()) {
    budget.spend_on_copy(text->footprint());
    out.append(*text);
  } else if (!value.is<Undefined>()) {
    write_repr(value, out, budget);
  }
}

Text to_text(const Value& value, Budget& budget) {
  Text text;
  print(value, text, budget);
  text.is_markup = value.is<Text>() && value.text().is_markup;
  return text;
}

Text to_repr(const Value& value, Budget& budget) {
  Text text;
  write_repr(value, text, budget);
  return text;
}

Text to_json(const Value& value, const JsonStyle& style, Budget& budget) {
  Text text;
  JsonWriter(style, text, budget).write(value, 0);
  return text;
}

}  // namespace fsdp::data::jinja
