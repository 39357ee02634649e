#pragma once

#include <span>

#include "data/tokenizer/added_tokens.h"
#include "data/tokenizer/bpe.h"
#include "data/tokenizer/pattern.h"

namespace fsdp::data {

/// Byte-level BPE that gives the ids of Hugging Face's tokenizers library. Threads may share it.
class Tokenizer {
 public:
  /// Parses the text of a tokenizer.json. `origin` starts the error messages.
  Tokenizer(std::string_view json, std::string_view origin);
  Tokenizer(const Tokenizer&) = delete;
  Tokenizer& operator=(const Tokenizer&) = delete;

  /// Returns one more than the highest id.
  int32_t size() const { return static_cast<int32_t>(bytes_of_.size()); }
  /// Returns a hash of the file.
  uint64_t key() const { return key_; }
  /// Returns true if a text's ids are just its bytes. Only then may the text be other than UTF-8.
  bool is_bytes() const { return is_bytes_; }
  /// Returns the tokens that go before a whole text, such as a beginning-of-text (BOS) token.
  const std::vector<int32_t>& prefix() const { return spec_.prefix; }

  /// Returns the text's tokens, without the prefix.
  std::vector<int32_t> encode(std::string_view text) const;
  /// Returns the token's bytes, which need not be whole characters. There are none if no token has that id.
  std::string_view decode(int32_t token) const;
  /// Returns the id of the added token that is spelled so.
  std::optional<int32_t> find_added(std::string_view spelling) const;

  /// Returns the first offset from `from` on at which valid UTF-8 can be cut without changing its tokens, or its size.
  size_t next_cut(std::string_view text, size_t from) const;

 private:
  void encode_words(std::string_view text, std::span<Matcher> splitters, std::vector<int32_t>& tokens) const;

  TokenizerSpec spec_;
  uint64_t key_;
  AddedTokens added_, added_normalized_;
  std::vector<Pattern> patterns_;
  Pattern word_end_;
  Bpe bpe_;
  std::vector<std::string_view> bytes_of_;
  bool is_bytes_;
};

}  // namespace fsdp::data
