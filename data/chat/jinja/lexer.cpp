#include "data/chat/jinja/lexer.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <optional>

#include "data/chat/jinja/limits.h"
#include "data/tokenizer/unicode.h"
#include "fsdp/core/format.h"
#include "runtime/check.h"

namespace fsdp::data::jinja {
namespace {

bool is_ascii_digit(char byte) { return byte >= '0' && byte <= '9'; }

bool is_name_byte(char byte) {
  return is_ascii_digit(byte) || byte == '_' || (byte >= 'a' && byte <= 'z') || (byte >= 'A' && byte <= 'Z');
}

bool skip_prefix(std::string_view& rest, std::string_view prefix) {
  if (!rest.starts_with(prefix)) return false;
  rest.remove_prefix(prefix.size());
  return true;
}

/// Jinja ends all lines with a line feed, and drops the last one.
std::string with_plain_line_ends(std::string_view source) {
  std::string plain;
  for (size_t i = 0; i < source.size(); ++i) {
    if (source.substr(i, 2) != "\r\n") plain += source[i] == '\r' ? '\n' : source[i];
  }
  if (plain.ends_with('\n')) plain.pop_back();
  return plain;
}

class Lexer {
 public:
  explicit Lexer(std::string_view source) : source_(source), rest_(source) {}

  std::vector<Lexeme> run() && {
    while (!rest_.empty()) {
      size_t tag = rest_.find('{');
      while (tag != std::string_view::npos && rest_.substr(tag + 1, 1).find_first_of("{%#") != 0) {
        tag = rest_.find('{', tag + 1);
      }
      read_text(std::min(tag, rest_.size()));
      if (!rest_.empty()) read_tag();
    }
    add(Lexeme::Kind::kEnd, "");
    return std::move(lexemes_);
  }

 private:
  int line() {
    const size_t at = source_.size() - rest_.size();
    line_ += static_cast<int>(std::count(source_.begin() + counted_, source_.begin() + at, '\n'));
    counted_ = at;
    return line_;
  }

  void add(Lexeme::Kind kind, std::string_view text) { lexemes_.push_back({kind, std::string(text), line()}); }

  std::string_view take(size_t size) { return std::exchange(rest_, rest_.substr(size)).substr(0, size); }

  /// Reads the text before a tag, less the white space that the tag removes.
  void read_text(size_t size) {
    const bool starts_line = rest_.size() == source_.size() || source_[source_.size() - rest_.size() - 1] == '\n';
    std::string_view text = take(size);
    const std::string_view control = rest_.substr(std::min<size_t>(2, rest_.size()), 1);
    if (control == "-") {
      text = strip_right(text);
    } else if (!rest_.empty() && control != "+" && !rest_.starts_with("{{")) {
      const size_t line_start = text.rfind('\n') + 1;
      if ((line_start > 0 || starts_line) && strip_left(text.substr(line_start)).empty())
        text = text.substr(0, line_start);
    }
    if (!text.empty()) add(Lexeme::Kind::kText, text);
  }

  /// Skips the end of a tag if it comes next, with the white space that it removes.
  static bool skip_tag_end(std::string_view& rest, std::string_view end) {
    const bool is_block = end != "}}";
    const bool has_control = rest.starts_with('-') || (is_block && rest.starts_with('+'));
    if (!rest.substr(has_control ? 1 : 0).starts_with(end)) return false;
    const bool strips = rest[0] == '-';
    rest.remove_prefix(end.size() + (has_control ? 1 : 0));
    if (strips) rest = strip_left(rest);
    if (is_block && !has_control) skip_prefix(rest, "\n");
    return true;
  }

  /// Returns what follows the word, if `tag` starts with a block tag that has it.
  static std::optional<std::string_view> after_keyword(std::string_view tag, std::string_view word) {
    if (!skip_prefix(tag, "{%-") && !skip_prefix(tag, "{%+") && !skip_prefix(tag, "{%")) return {};
    tag = strip_left(tag);
    return skip_prefix(tag, word) ? std::optional(strip_left(tag)) : std::nullopt;
  }

  void read_tag() {
    const int first_line = line();
    if (const auto end = after_keyword(rest_, "raw"); end && (end->starts_with("%}") || end->starts_with("-%}"))) {
      rest_ = end->starts_with('-') ? strip_left(end->substr(3)) : end->substr(2);
      return read_raw(first_line);
    }
    const std::string_view start = take(2);
    if (!skip_prefix(rest_, "-")) skip_prefix(rest_, "+");
    if (start == "{#") {
      const size_t end = rest_.find("#}");
      require(end != std::string_view::npos, "line {}: a comment is not closed", first_line);
      take(end > 0 && (rest_[end - 1] == '-' || rest_[end - 1] == '+') ? end - 1 : end);
      skip_tag_end(rest_, "#}");
      return;
    }
    const std::string_view end = start == "{{" ? "}}" : "%}";
    add(Lexeme::Kind::kSymbol, start);
    // Within brackets, two braces end two dicts and not the tag.
    for (int open = 0; rest_ = strip_left(rest_), open > 0 || !skip_tag_end(rest_, end);) {
      require(!rest_.empty(), "line {}: a tag is not closed", first_line);
      if (rest_.substr(0, 1).find_first_of("([{") == 0) ++open;
      if (rest_.substr(0, 1).find_first_of(")]}") == 0) --open;
      read_lexeme();
    }
    add(Lexeme::Kind::kSymbol, end);
  }

  void read_raw(int first_line) {
    for (size_t tag = rest_.find("{%"); tag != std::string_view::npos; tag = rest_.find("{%", tag + 1)) {
      if (auto after = after_keyword(rest_.substr(tag), "endraw"); after && skip_tag_end(*after, "%}")) {
        read_text(tag);
        rest_ = *after;
        return;
      }
    }
    fail("line {}: a raw block is not closed", first_line);
  }

  void read_lexeme() {
    constexpr std::array<std::string_view, 6> kLongSymbols{"//", "**", "==", "!=", "<=", ">="};
    if (rest_[0] == '"' || rest_[0] == '\'') return read_string();
    if (is_ascii_digit(rest_[0])) return read_number();
    if (is_name_byte(rest_[0])) {
      return add(Lexeme::Kind::kName, take(std::ranges::find_if_not(rest_, is_name_byte) - rest_.begin()));
    }
    if (std::ranges::count(kLongSymbols, rest_.substr(0, 2)) > 0) return add(Lexeme::Kind::kSymbol, take(2));
    if (rest_.substr(0, 1).find_first_of("+-*/%~[](){}<>=.:|,") != 0) {
      fail("line {}: a tag has a character that Jinja does not allow, at {}", line(), quote(rest_.substr(0, 16)));
    }
    add(Lexeme::Kind::kSymbol, take(1));
  }

  void read_number() {
    const auto digit_at = [&](size_t at) { return at < rest_.size() && is_ascii_digit(rest_[at]); };
    const auto has_at = [&](size_t at, const char* choices) { return rest_.substr(at, 1).find_first_of(choices) == 0; };
    const auto skip_digits = [&](size_t at) {
      while (digit_at(at) || (has_at(at, "_") && digit_at(at + 1))) ++at;
      return at;
    };
    const size_t whole = skip_digits(0);
    size_t end = whole;
    // In a.0.1, the numbers are two indices.
    if (source_[source_.size() - rest_.size() - 1] != '.') {
      if (has_at(end, ".") && digit_at(end + 1)) end = skip_digits(end + 1);
      if (has_at(end, "eE")) {
        if (const size_t exponent = end + (has_at(end + 1, "+-") ? 2 : 1); digit_at(exponent))
          end = skip_digits(exponent);
      }
    }
    std::string digits(take(end));
    std::erase(digits, '_');
    add(end == whole ? Lexeme::Kind::kInteger : Lexeme::Kind::kFloat, digits);
  }

  void read_string() {
    const int first_line = line();
    const std::string_view delimiter = take(1);
    std::string text;
    while (!skip_prefix(rest_, delimiter)) {
      require(rest_.size() > 1, "line {}: a string is not closed", first_line);
      if (skip_prefix(rest_, "\\")) {
        read_escape(text);
      } else {
        text += take(1);
      }
    }
    add(Lexeme::Kind::kString, text);
  }

  /// Reads what follows a backslash. As in Python, the backslash stays if it starts no escape.
  void read_escape(std::string& text) {
    const char letter = rest_[0];
    if (skip_prefix(rest_, "\n")) return;
    if (const size_t named = std::string_view("\\'\"abfnrtv").find(letter); named != std::string_view::npos) {
      take(1);
      text += "\\'\"\a\b\f\n\r\t\v"[named];
      return;
    }
    const bool octal = letter >= '0' && letter <= '7';
    const size_t size = octal ? 3 : letter == 'x' ? 2 : letter == 'u' ? 4 : letter == 'U' ? 8 : 0;
    if (size == 0 && letter != 'N' && static_cast<unsigned char>(letter) < 0x80) {
      text += '\\';
      return;
    }
    const std::string_view digits = rest_.substr(octal ? 0 : 1, size);
    uint32_t code = 0;
    const char* end = std::from_chars(digits.data(), digits.data() + digits.size(), code, octal ? 8 : 16).ptr;
    const bool complete = octal || (size > 0 && static_cast<size_t>(end - digits.data()) == size);
    if (!complete || code > 0x10FFFF || (code >= 0xD800 && code < 0xE000)) {
      fail("line {}: the escape at {} is not supported", line(), quote(rest_.substr(0, 12)));
    }
    take(end - rest_.data());
    append_character(text, code);
  }

  std::string_view source_, rest_;
  size_t counted_ = 0;  // The lines before this offset are in line_.
  int line_ = 1;
  std::vector<Lexeme> lexemes_;
};

}  // namespace

std::vector<Lexeme> lex(std::string_view source) {
  if (source.size() > kMaxTemplateBytes) fail("it is larger than the limit of {}", format_bytes(kMaxTemplateBytes));
  require(find_invalid_utf8(source) == std::string_view::npos, "it is not valid UTF-8");
  const std::string plain = with_plain_line_ends(source);
  return Lexer(plain).run();
}

}  // namespace fsdp::data::jinja
