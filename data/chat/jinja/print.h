// Values as text, in the ways that Python writes them.
#pragma once

#include "data/chat/jinja/value.h"

namespace fsdp::data::jinja {

/// Appends what {{ value }} writes, which is Python's str.
void print(const Value& value, Text& out, Budget& budget);
Text to_text(const Value& value, Budget& budget);
Text to_repr(const Value& value, Budget& budget);

/// These are the arguments of Python's json.dumps.
struct JsonStyle {
  bool ensure_ascii = false;
  std::optional<std::string> indent{};
  std::string item_separator = ", ", key_separator = ": ";
  bool sort_keys = false;
};
Text to_json(const Value& value, const JsonStyle& style, Budget& budget);

}  // namespace fsdp::data::jinja
