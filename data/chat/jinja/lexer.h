#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace fsdp::data::jinja {

struct Lexeme {
  enum class Kind : uint8_t {
    kText,    // Text is what lies outside all tags.
    kString,  // A string's text has neither quotes nor escapes.
    kInteger,
    kFloat,
    kName,
    kSymbol,  // A symbol is an operator, or one end of a tag.
    kEnd,
  };
  Kind kind;
  std::string text;
  int line;
};

/// Cuts a template up, and drops its comments and the white space that trim_blocks, lstrip_blocks and dashes remove.
/// The last lexeme is kEnd.
std::vector<Lexeme> lex(std::string_view source);

}  // namespace fsdp::data::jinja
