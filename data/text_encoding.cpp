#include "data/text_encoding.h"

#include <algorithm>

#include "data/tokenizer/unicode.h"
#include "fsdp/core/format.h"
#include "runtime/check.h"
#include "runtime/hash.h"

namespace fsdp::data {

size_t add_prefix_once(std::vector<int32_t>& tokens, const Tokenizer& tokenizer) {
  const std::vector<int32_t>& prefix = tokenizer.prefix();
  if (std::ranges::mismatch(prefix, tokens).in1 == prefix.end()) return 0;
  tokens.insert(tokens.begin(), prefix.begin(), prefix.end());
  return prefix.size();
}

uint64_t TextEncoding::key() const { return derive_key(tokenizer_.key(), "text"); }

void TextEncoding::check(const TextFile& file) const {
  const size_t invalid = find_invalid_utf8(file.text());
  if (invalid != std::string_view::npos) fail("{}: the text is not valid UTF-8. Save it as that", file.place(invalid));
}

size_t TextEncoding::next_cut(const TextFile& file, size_t from) const {
  constexpr size_t kMaxUnbrokenBytes = size_t{4} << 20;
  const std::string_view text = file.text();
  try {
    const size_t cut = tokenizer_.next_cut(text.substr(0, character_start(text, from + 2 * kMaxUnbrokenBytes)), from);
    require(cut - from <= kMaxUnbrokenBytes, "no word ends for {}. Remove that part, or divide the text into records",
            format_bytes(kMaxUnbrokenBytes));
    return cut;
  } catch (const Error& error) {
    fail("{} or later: {}", file.place(from), error.what());
  }
}

std::string TextEncoding::encode(const TextFile& file, size_t begin, size_t end) const {
  std::vector<int32_t> tokens;
  try {
    tokens = tokenizer_.encode(file.text().substr(begin, end - begin), begin == 0 ? Place::kStart : Place::kContinued);
  } catch (const Error& error) {
    fail("{} or later: {}", file.place(begin), error.what());
  }
  if (begin == 0) add_prefix_once(tokens, tokenizer_);
  std::string bytes;
  bytes.reserve(tokens.size() * width());
  for (const int32_t& token : tokens) bytes.append(reinterpret_cast<const char*>(&token), width());  // Little-endian.
  return bytes;
}

}  // namespace fsdp::data
