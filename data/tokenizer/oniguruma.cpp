#include "data/tokenizer/oniguruma.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <optional>

#include "data/tokenizer/unicode.h"
#include "fsdp/core/format.h"
#include "runtime/check.h"

namespace fsdp::data {
namespace {

constexpr int kMaxGroupDepth = 32;
constexpr size_t kMaxJoinsBytes = 24'000;  // PCRE2 compiles a pattern into at most 64 KiB.
constexpr std::string_view kAnyCharacter = R"([\s\S])";
constexpr std::string_view kWordInClass = R"(\p{Alphabetic}\p{M}\p{Nd}\p{Pc})";
constexpr std::string_view kWordOutsideClass = R"(\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\xb2\xb3\xb9\xbc-\xbe)";
constexpr std::string_view kCategories =
    " L Lu Ll Lt Lm Lo M Mn Mc Me N Nd Nl No P Pc Pd Ps Pe Pi Pf Po S Sm Sc Sk So Z Zs Zl Zp C Cc Cf Co Cn ";

/// A part of a pattern, with what Glushkov's construction needs to know of it.
struct Fragment {
  std::string text{};
  std::string first{}, last{};  // These alternatives, each after a bar, match its possible first and last characters.
  bool may_be_empty = true;
  bool is_one_character = false;
};

Fragment one_of(std::string_view set) {
  const std::string alternative = "|" + std::string(set);
  return {std::string(set), alternative, alternative, false, true};
}

class Translator {
 public:
  explicit Translator(std::string_view expression) : rest_(expression) {}

  Translation run() {
    Fragment all = alternatives(0, /*caseless=*/false);
    if (!rest_.empty()) refuse("an unmatched )");
    if (has_no_seams_) return {std::move(all.text), ""};
    return {std::move(all.text), fmt::format("(?<={0})(?={0})(?!(?!){1})", kAnyCharacter, joins_)};
  }

 private:
  [[noreturn]] static void refuse(std::string_view what) { fail("it has {}", what); }

  bool take(std::string_view start) {
    if (!rest_.starts_with(start)) return false;
    rest_.remove_prefix(start.size());
    return true;
  }

  std::string_view take_until(char end) {
    const size_t size = rest_.find(end);
    if (size == std::string_view::npos) refuse(fmt::format("no closing {}", end));
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(size + 1);
    return taken;
  }

  /// Notes that the first character of `after` may follow the last of `before`.
  void join(const Fragment& before, const Fragment& after) {
    if (before.last.empty() || after.first.empty() || has_no_seams_) return;
    joins_ += fmt::format("|(?<={})(?:{})", before.last.substr(1), after.first.substr(1));
    has_no_seams_ = joins_.size() > kMaxJoinsBytes;
  }

  Fragment alternatives(int depth, bool caseless) {
    if (depth > kMaxGroupDepth) refuse(fmt::format("groups more than {} deep", kMaxGroupDepth));
    Fragment all = sequence(depth, caseless);
    while (take("|")) {
      const Fragment next = sequence(depth, caseless);
      all = {all.text + "|" + next.text, all.first + next.first, all.last + next.last,
             all.may_be_empty || next.may_be_empty};
    }
    return all;
  }

  Fragment sequence(int depth, bool caseless) {
    Fragment all;
    while (!rest_.empty() && rest_[0] != '|' && rest_[0] != ')') {
      // In Oniguruma this flag opens a group, which takes in the later alternatives too.
      const Fragment next = take("(?i)") ? wrap("(?:", alternatives(depth + 1, true)) : repeated(item(depth, caseless));
      join(all, next);
      all.text += next.text;
      if (all.may_be_empty) all.first += next.first;
      all.last = next.may_be_empty ? all.last + next.last : next.last;
      all.may_be_empty = all.may_be_empty && next.may_be_empty;
    }
    return all;
  }

  static Fragment wrap(std::string_view opening, Fragment inner) {
    inner.text = fmt::format("{}{})", opening, inner.text);
    inner.is_one_character = false;
    return inner;
  }

  /// Returns the digits and the comma of a {n,m}. Any other brace stands for itself.
  std::optional<std::string_view> interval() const {
    const size_t end = rest_.find_first_not_of("0123456789,", 1);
    if (!rest_.starts_with('{') || end == std::string_view::npos || rest_[end] != '}') return {};
    const std::string_view counts = rest_.substr(1, end - 1);
    if (counts.empty() || counts == "," || std::ranges::count(counts, ',') > 1) return {};
    return counts;
  }

  /// To Oniguruma, x{1,3}+ and x{3}? have two quantifiers each. To PCRE2 they are possessive and lazy.
  Fragment repeated(Fragment part) {
    for (int count = 0;; ++count) {
      std::string quantifier;
      if (const auto counts = interval()) {
        rest_.remove_prefix(counts->size() + 2);
        quantifier = fmt::format("{{{}{}}}", counts->starts_with(',') ? "0" : "", *counts);
        if (counts->find(',') != std::string_view::npos && take("?")) quantifier += '?';
      } else if (rest_.find_first_of("?*+") == 0) {
        quantifier = rest_.substr(0, rest_.find_first_of("?+", 1) == 1 ? 2 : 1);
        rest_.remove_prefix(quantifier.size());
      } else {
        return part;
      }
      if (count == 2) refuse("three quantifiers in a row");
      if (quantifier[0] != '?') {
        if (part.may_be_empty) refuse("a repetition of what may be empty");
        join(part, part);
      }
      if (!part.is_one_character) part = wrap("(?:", std::move(part));
      part.text += quantifier;
      part.is_one_character = false;
      part.may_be_empty = quantifier[0] == '?' || quantifier[0] == '*' || quantifier.starts_with("{0");
    }
  }

  Fragment looking_behind(std::string text) {
    has_no_seams_ = true;
    return {std::move(text)};
  }

  Fragment item(int depth, bool caseless) {
    if (take("(")) return group(depth, caseless);
    if (take(".")) return one_of(R"([^\n])");
    if (take("^")) return looking_behind(R"((?:\A|(?<=\n)(?!\z)))");
    if (take(R"(\A)")) return looking_behind(R"(\A)");
    if (take(R"(\b)")) {
      return looking_behind(fmt::format("(?:(?<=[{0}])(?![{0}])|(?<![{0}])(?=[{0}]))", kWordOutsideClass));
    }
    if (take("$")) return {R"((?=\n|\z))", one_of(kAnyCharacter).first};
    if (take(R"(\z)")) return {R"(\z)", one_of(kAnyCharacter).first};
    if (rest_.find_first_of("?*+") == 0 || interval()) refuse("a quantifier with nothing to repeat");
    if (!caseless && take(R"(\w)")) return one_of(fmt::format("[{}]", kWordOutsideClass));
    if (!caseless && take(R"(\W)")) return one_of(fmt::format("[^{}]", kWordOutsideClass));
    if (!caseless && take(R"(\h)")) return one_of("[0-9A-Fa-f]");
    if (caseless) refuse_ligatures();
    const std::string set = take("[") ? character_class(caseless) : member(caseless);
    return one_of(caseless ? "(?i:" + set + ")" : set);
  }

  /// Oniguruma lets two letters match one character, as "ss" does the sharp s.
  void refuse_ligatures() const {
    std::string two(rest_.substr(0, 2));
    for (char& letter : two) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
    for (const std::string_view ligature : {"ss", "st", "ff", "fi", "fl"}) {
      if (two == ligature) refuse(fmt::format("{} without regard to case", quote(two)));
    }
  }

  Fragment group(int depth, bool caseless) {
    constexpr std::array<std::string_view, 7> kKinds{"?:", "?i:", "?>", "?=", "?!", "?<=", "?<!"};
    const auto* found = std::ranges::find_if(kKinds, [&](std::string_view each) { return take(each); });
    if (found == kKinds.end() && rest_.starts_with('?'))
      refuse(fmt::format("the group ({}", quote(rest_.substr(0, 2))));
    const std::string_view kind = found == kKinds.end() ? "?:" : *found;
    Fragment inner = alternatives(depth + 1, caseless || kind == "?i:");
    if (!take(")")) refuse("no closing )");
    inner = wrap(fmt::format("({}", kind == "?i:" ? "?:" : kind), std::move(inner));
    if (kind.starts_with("?<")) return looking_behind(inner.text);
    inner.may_be_empty = inner.may_be_empty || kind == "?=" || kind == "?!";
    return inner;
  }

  std::string character_class(bool caseless) {
    std::string set = take("^") ? "[^" : "[";
    if (caseless && set == "[^") refuse("a negated class without regard to case");
    for (const size_t empty = set.size(); set.size() == empty || !take("]");) {
      if (rest_.starts_with('[') || rest_.starts_with("&&")) refuse("a class within a class");
      set += member(caseless);
      if (!rest_.starts_with("-]") && take("-")) set += "-" + member(caseless);
    }
    return set + "]";
  }

  /// Reads a character, or an escape that stands for several, and spells it as within a class.
  std::string member(bool caseless) {
    if (rest_.empty() || rest_ == "\\") refuse("an unfinished class or escape");
    const bool escaped = take("\\");
    char32_t character = take_character(rest_);
    if (escaped && character < 0x80 && std::isalnum(static_cast<int>(character)) != 0) {
      const auto letter = static_cast<char>(character);
      if (const std::optional<char32_t> meant = escaped_character(letter)) {
        character = *meant;
      } else {
        if (caseless) refuse(fmt::format("\\{} without regard to case", letter));
        return escaped_set(letter);
      }
    }
    if (caseless && character >= 0x80) refuse("a character beyond ASCII without regard to case");
    return fmt::format("\\x{{{:x}}}", static_cast<uint32_t>(character));
  }

  std::optional<char32_t> escaped_character(char letter) {
    constexpr std::string_view kLetters = "tnvfrae", kControls = "\t\n\v\f\r\a\x1b";
    if (const size_t at = kLetters.find(letter); at != std::string_view::npos) return kControls[at];
    if (letter != 'x' && letter != 'u') return {};
    const bool braced = letter == 'x' && take("{");
    const std::string_view digits = braced ? take_until('}') : rest_.substr(0, letter == 'x' ? 2 : 4);
    if (!braced) rest_.remove_prefix(digits.size());
    uint32_t code = 0;
    const auto [end, error] = std::from_chars(digits.begin(), digits.end(), code, 16);
    // Without braces, \x names a byte and not a character.
    if (error != std::errc() || end != digits.end() || (letter == 'x' && !braced && code >= 0x80)) {
      refuse(fmt::format("\\{} before {}", letter, quote(digits)));
    }
    return code;
  }

  /// PCRE2's own \s also takes U+180E, its \h is a space, and its scripts take in the characters that they share.
  std::string escaped_set(char letter) {
    if (letter == 's' || letter == 'S') return letter == 's' ? R"(\p{White_Space})" : R"(\P{White_Space})";
    if (letter == 'd' || letter == 'D') return letter == 'd' ? R"(\p{Nd})" : R"(\P{Nd})";
    if (letter == 'w') return std::string(kWordInClass);
    if (letter == 'h') return "0-9A-Fa-f";
    if ((letter != 'p' && letter != 'P') || !take("{")) refuse(fmt::format("\\{}", letter));
    const bool negated = (letter == 'P') != take("^");
    const std::string_view name = take_until('}');
    const bool is_category = kCategories.find(fmt::format(" {} ", name)) != std::string_view::npos;
    return fmt::format("\\{}{{{}{}}}", negated ? 'P' : 'p', is_category ? "" : "sc:", name);
  }

  std::string_view rest_;
  std::string joins_;  // Each of these alternatives matches between two characters that one attempt may look at.
  bool has_no_seams_ = false;
};

}  // namespace

Translation translate_oniguruma(std::string_view expression) {
  require(expression.size() <= kMaxPatternBytes, "it is longer than {} bytes", kMaxPatternBytes);
  return Translator(expression).run();
}

}  // namespace fsdp::data
