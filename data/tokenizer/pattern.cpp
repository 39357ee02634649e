#include "data/tokenizer/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>
#include <new>
#include <string>

#include "runtime/check.h"

namespace fsdp::data {
namespace {

std::string reason(int error) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(error, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

/// PCRE2's own \s also takes U+180E, which Unicode and Hugging Face's engine no longer count as a space.
std::string spell_out_spaces(std::string_view expression) {
  std::string spelled;
  bool escaped = false;
  for (const char letter : expression) {
    if (escaped && (letter == 's' || letter == 'S')) {
      spelled += letter == 's' ? "p{White_Space}" : "P{White_Space}";
    } else {
      spelled += letter;
    }
    escaped = !escaped && letter == '\\';
  }
  return spelled;
}

}  // namespace

Pattern::Pattern(std::string_view expression) {
  const std::string spelled = spell_out_spaces(expression);
  int error = 0;
  PCRE2_SIZE offset = 0;
  code_.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(spelled.data()), spelled.size(), PCRE2_UTF | PCRE2_UCP, &error,
                            &offset, nullptr),
              pcre2_code_free);
  if (!code_) fail("cannot compile the pattern {}: {}. PCRE2 10.40 or later is needed", expression, reason(error));
  pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE);  // Where that is forbidden, matching is only slower.
}

Matcher::Matcher(const Pattern& pattern)
    : code_(pattern.code_.get()), data_(pcre2_match_data_create(1, nullptr), pcre2_match_data_free) {
  if (!data_) throw std::bad_alloc();
}

std::optional<Matcher::Match> Matcher::find(std::string_view text, size_t from) {
  const int result = pcre2_match(code_, reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), from,
                                 PCRE2_NO_UTF_CHECK, data_.get(), nullptr);
  if (result == PCRE2_ERROR_NOMATCH) return {};
  if (result < 0) fail("cannot split the text into words: {}", reason(result));
  const PCRE2_SIZE* offsets = pcre2_get_ovector_pointer(data_.get());
  return Match{offsets[0], offsets[1]};
}

}  // namespace fsdp::data
