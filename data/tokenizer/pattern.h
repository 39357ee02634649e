#pragma once

#include <memory>
#include <optional>
#include <string_view>

struct pcre2_real_code_8;
struct pcre2_real_match_data_8;

namespace fsdp::data {

/// A compiled regular expression over UTF-8, in which \s is Unicode's White_Space. Threads may share it.
class Pattern {
 public:
  explicit Pattern(std::string_view expression);

 private:
  friend class Matcher;
  std::shared_ptr<pcre2_real_code_8> code_;
};

/// One thread's means of searching for a pattern, which must outlive it.
class Matcher {
 public:
  explicit Matcher(const Pattern& pattern);

  struct Match {
    size_t begin, end;
  };
  /// Returns the first match from the character at `from` on. The text must be valid UTF-8, which is not checked.
  std::optional<Match> find(std::string_view text, size_t from);

 private:
  const pcre2_real_code_8* code_;
  std::unique_ptr<pcre2_real_match_data_8, void (*)(pcre2_real_match_data_8*)> data_;
};

}  // namespace fsdp::data
