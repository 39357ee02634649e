#pragma once

#include <span>

#include "data/tokenizer/added_tokens.h"
#include "data/tokenizer/bpe.h"
#include "data/tokenizer/pattern.h"

namespace fsdp::data {

/// Byte-level BPE that gives the ids of Hugging Face's tokenizers library. Threads may share it.
class Tokenizer {
 public:
  /// From the text of a tokenizer.json. `origin` starts the messages.
  Tokenizer(std::string_view json, std::string_view origin);
  Tokenizer(const Tokenizer&) = delete;
  Tokenizer& operator=(const Tokenizer&) = delete;

  /// One more than the highest id.
  int32_t size() const { return static_cast<int32_t>(bytes_of_.size()); }
  /// A hash of the file.
  uint64_t key() const { return key_; }
  /// True if a text's ids are just its bytes. Only then may it be other than UTF-8.
  bool is_bytes() const { return is_bytes_; }
  /// What goes before a whole text, such as a beginning-of-text token.
  const std::vector<int32_t>& prefix() const { return spec_.prefix; }

  /// Without the prefix.
  std::vector<int32_t> encode(std::string_view text) const;
  /// Its bytes, which need not be whole characters. Empty if no token has that id.
  std::string_view decode(int32_t token) const;
  /// The id of the added token that is spelled so.
  std::optional<int32_t> find_added(std::string_view spelling) const;

  /// The first offset from `from` on at which valid UTF-8 can be cut in two without changing its tokens, or its size.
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
