#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

struct pcre2_real_code_8;
struct pcre2_real_match_data_8;

namespace fsdp::data {

/// A compiled regular expression over UTF-8, with the meaning that Oniguruma gives it. Threads may share it.
class Pattern {
 public:
  /// Refuses by name what it could only approximate.
  explicit Pattern(std::string_view expression);
  /// Returns the pattern that matches just this text.
  static Pattern literal(std::string_view text);

  const std::string& expression() const { return expression_; }
  bool operator==(const Pattern& other) const { return expression_ == other.expression_; }

 private:
  friend class Matcher;
  std::string expression_;
  std::shared_ptr<pcre2_real_code_8> code_, seams_;  // See Translation. A pattern may have no seams.
};

/// One thread's means of searching. Texts must be valid UTF-8, which is not checked.
class Matcher {
 public:
  Matcher();

  struct Match {
    size_t begin, end;
  };
  /// Returns the first match from the character at `from` on.
  std::optional<Match> find(const Pattern& pattern, std::string_view text, size_t from);
  /// Returns the match after `previous`. As in Oniguruma, an empty one does not count where the previous one ends.
  std::optional<Match> next(const Pattern& pattern, std::string_view text, Match previous);

  /// Returns true if no match spans the place between two excerpts, and none beside it depends on what lies beyond
  /// them.
  bool is_seam(const Pattern& pattern, std::string_view left, std::string_view right);

 private:
  std::optional<Match> search(const pcre2_real_code_8* code, std::string_view text, size_t from);

  std::unique_ptr<pcre2_real_match_data_8, void (*)(pcre2_real_match_data_8*)> data_;
};

}  // namespace fsdp::data
