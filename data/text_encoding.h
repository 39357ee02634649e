#pragma once

#include "data/token_cache.h"
#include "data/tokenizer/tokenizer.h"

namespace fsdp::data {

/// Puts the tokenizer's prefix, such as a beginning-of-text token, before tokens that do not start with it already.
/// Returns how many tokens it added.
size_t add_prefix_once(std::vector<int32_t>& tokens, const Tokenizer& tokenizer);

/// Encodes plain text as one stream, with the tokens that the whole of it would give at once.
class TextEncoding final : public Encoding {
 public:
  explicit TextEncoding(const Tokenizer& tokenizer) : tokenizer_(tokenizer) {}

  /// Returns the size of each token in bytes.
  int width() const { return tokenizer_.size() <= 1 << 16 ? 2 : 4; }

  uint64_t key() const override;
  void check(const TextFile& file) const override;
  size_t next_cut(const TextFile& file, size_t from) const override;
  std::string encode(const TextFile& file, size_t begin, size_t end) const override;

 private:
  const Tokenizer& tokenizer_;
};

}  // namespace fsdp::data
