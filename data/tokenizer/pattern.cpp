#include "data/tokenizer/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>
#include <new>

#include "data/tokenizer/oniguruma.h"
#include "data/tokenizer/unicode.h"
#include "fsdp/core/format.h"
#include "runtime/check.h"

namespace fsdp::data {
namespace {

std::string reason(int error) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(error, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

std::shared_ptr<pcre2_code> compile_pcre2(std::string_view expression) {
  int error = 0;
  PCRE2_SIZE offset = 0;
  std::shared_ptr<pcre2_code> code(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(expression.data()), expression.size(),
                                                 PCRE2_UTF | PCRE2_UCP, &error, &offset, nullptr),
                                   pcre2_code_free);
  if (!code) fail("PCRE2, which must be 10.40 or later, says: {}", reason(error));
  pcre2_jit_compile(code.get(), PCRE2_JIT_COMPLETE);  // Where that is forbidden, matching is only slower.
  return code;
}

size_t after_character(std::string_view text, size_t at) {
  std::string_view rest = text.substr(at);
  take_character(rest);
  return text.size() - rest.size();
}

}  // namespace

Pattern::Pattern(std::string_view expression) : expression_(expression) {
  try {
    const Translation translation = translate_oniguruma(expression);
    code_ = compile_pcre2(translation.pcre2);
    if (!translation.seams.empty()) seams_ = compile_pcre2(translation.seams);
  } catch (const Error& error) {
    fail("the pattern {} cannot be matched exactly, since {}", quote(expression), error.what());
  }
}

Pattern Pattern::literal(std::string_view text) {
  constexpr std::string_view kOperators = R"(\^$.|?*+()[]{})";
  std::string escaped;
  for (const char byte : text) {
    if (kOperators.find(byte) != std::string_view::npos) escaped += '\\';
    escaped += byte;
  }
  return Pattern(escaped);
}

Matcher::Matcher() : data_(pcre2_match_data_create(1, nullptr), pcre2_match_data_free) {
  if (!data_) throw std::bad_alloc();
}

std::optional<Matcher::Match> Matcher::search(const pcre2_code* code, std::string_view text, size_t from) {
  const int result = pcre2_match(code, reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), from, PCRE2_NO_UTF_CHECK,
                                 data_.get(), nullptr);
  if (result == PCRE2_ERROR_NOMATCH) return {};
  if (result < 0) fail("cannot split the text into words: {}", reason(result));
  const PCRE2_SIZE* offsets = pcre2_get_ovector_pointer(data_.get());
  return Match{offsets[0], offsets[1]};
}

std::optional<Matcher::Match> Matcher::find(const Pattern& pattern, std::string_view text, size_t from) {
  return search(pattern.code_.get(), text, from);
}

std::optional<Matcher::Match> Matcher::next(const Pattern& pattern, std::string_view text, Match previous) {
  const std::optional<Match> match = find(pattern, text, previous.end);
  if (!match || match->end > previous.end) return match;
  return previous.end < text.size() ? find(pattern, text, after_character(text, previous.end)) : std::nullopt;
}

/// Another seam within each excerpt shields this one from the rest of the text.
bool Matcher::is_seam(const Pattern& pattern, std::string_view left, std::string_view right) {
  if (!pattern.seams_ || left.empty() || right.empty()) return false;
  const pcre2_code* seams = pattern.seams_.get();
  const std::string both = std::string(left).append(right);
  const std::optional<Match> here = search(seams, both, left.size());
  return here && here->begin == left.size() && search(seams, left, 0) && search(seams, right, 0);
}

}  // namespace fsdp::data
