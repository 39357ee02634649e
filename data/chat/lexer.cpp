#include "data/chat/lexer.h"

#include <algorithm>
#include <array>
#include <cctype>

#include "data/tokenizer/unicode.h"
#include "fsdp/core/format.h"
#include "runtime/check.h"

namespace fsdp::data::jinja {
namespace {

using Kind = Lexeme::Kind;

constexpr size_t kMaxLexemesInTag = 512;  // This bounds the depth of an expression.
constexpr std::array<std::string_view, 19> kSymbols{"==", "!=", "<=", ">=", "<", ">", "=", "+", "-", "~",
                                                    "%",  "|",  ".",  ",",  ":", "(", ")", "[", "]"};

bool is_digit(char letter) { return letter >= '0' && letter <= '9'; }
bool is_in_name(char letter) { return std::isalnum(static_cast<unsigned char>(letter)) != 0 || letter == '_'; }

class Lexer {
 public:
  explicit Lexer(std::string_view source) : source_(source), rest_(source) {}

  std::vector<Lexeme> run() {
    while (read_text()) {
      if (take("{#")) {
        skip_comment();
      } else {
        read_tag();
      }
    }
    lexemes_.push_back({Kind::kEnd});
    return std::move(lexemes_);
  }

 private:
  bool take(std::string_view start) {
    if (!rest_.starts_with(start)) return false;
    rest_.remove_prefix(start.size());
    return true;
  }

  /// Reads the text up to the next tag. Returns false if there is no tag.
  bool read_text() {
    size_t size = rest_.find('{');
    while (size != std::string_view::npos && rest_.substr(size + 1, 1).find_first_of("{%#") != 0) {
      size = rest_.find('{', size + 1);
    }
    std::string_view text = rest_.substr(0, size);
    rest_.remove_prefix(text.size());
    const std::string_view sign = rest_.empty() ? "" : rest_.substr(2, 1);
    if (sign == "-") {
      text = strip_right(text);
    } else if (!rest_.empty() && rest_[1] != '{' && sign != "+") {
      const std::string_view before = source_.substr(0, source_.size() - rest_.size());
      const std::string_view line = before.substr(before.rfind('\n') + 1);
      if (strip_left(line).empty()) text.remove_suffix(std::min(line.size(), text.size()));
    }
    if (!text.empty()) lexemes_.push_back({Kind::kText, std::string(text)});
    return !rest_.empty();
  }

  /// Takes the end of a tag if it comes next, with the white space that goes with it.
  bool take_end(const std::string& end) {
    if (take("-" + end)) {
      rest_ = strip_left(rest_);
    } else if (take(end)) {
      if (end != "}}") take("\n");
    } else {
      return end != "}}" && take("+" + end);
    }
    return true;
  }

  void skip_comment() {
    if (!take("-")) take("+");
    while (!take_end("#}")) {
      require(!rest_.empty(), "a comment is not closed");
      take_character(rest_);
    }
  }

  void read_tag() {
    const std::string start(rest_.substr(0, 2));
    const std::string end = start == "{{" ? "}}" : "%}";
    rest_.remove_prefix(start.size());
    if (!take("-")) take("+");
    lexemes_.push_back({Kind::kSymbol, start});
    for (size_t count = 0; rest_ = strip_left(rest_), !take_end(end); ++count) {
      require(!rest_.empty(), "a {} is not closed", start);
      require(count < kMaxLexemesInTag, "a tag has more than {} parts", kMaxLexemesInTag);
      lexemes_.push_back(read_lexeme());
    }
    lexemes_.push_back({Kind::kSymbol, end});
  }

  Lexeme read_lexeme() {
    if (rest_[0] == '\'' || rest_[0] == '"') return {Kind::kString, read_string()};
    const std::string word(rest_.begin(), std::ranges::find_if_not(rest_, is_in_name));
    if (!word.empty()) {
      take(word);
      if (!is_digit(word[0])) return {Kind::kName, word};
      require(word.size() < 10 && std::ranges::all_of(word, is_digit), "the number {} is not supported", quote(word));
      return {Kind::kNumber, word};
    }
    for (const std::string_view symbol : kSymbols) {
      if (take(symbol)) return {Kind::kSymbol, std::string(symbol)};
    }
    fail("the syntax at {} is not supported", quote(rest_));
  }

  std::string read_string() {
    constexpr std::string_view kEscaped = "ntr\\'\"";
    constexpr std::string_view kMeant = "\n\t\r\\'\"";
    const std::string_view mark = rest_.substr(0, 1);
    take(mark);
    std::string text;
    while (!take(mark)) {
      const bool escaped = take("\\");
      require(!rest_.empty(), "a string is not closed");
      const size_t escape = kEscaped.find(rest_[0]);
      if (escaped && escape == std::string_view::npos) fail("the escape before {} is not supported", quote(rest_));
      text += escaped ? kMeant[escape] : rest_[0];
      rest_.remove_prefix(1);
    }
    return text;
  }

  std::string_view source_, rest_;
  std::vector<Lexeme> lexemes_;
};

}  // namespace

std::vector<Lexeme> lex(std::string_view source) {
  require(find_invalid_utf8(source) == std::string_view::npos, "it is not valid UTF-8");
  std::string lines;
  for (size_t at = 0; at < source.size(); ++at) {
    if (source.substr(at, 2) != "\r\n") lines += source[at] == '\r' ? '\n' : source[at];
  }
  if (lines.ends_with('\n')) lines.pop_back();
  return Lexer(lines).run();
}

}  // namespace fsdp::data::jinja
