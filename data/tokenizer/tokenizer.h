#pragma once

#include <span>

#include "data/tokenizer/bpe.h"
#include "data/tokenizer/words.h"

namespace fsdp::data {

/// A BPE tokenizer that gives the ids of Hugging Face's tokenizers library. Threads may share it.
class Tokenizer {
 public:
  /// Parses the text of a tokenizer.json. `origin` starts the error messages.
  Tokenizer(std::string_view json, std::string_view origin);
  Tokenizer(TokenizerSpec spec, std::string_view origin);
  Tokenizer(const Tokenizer&) = delete;
  Tokenizer& operator=(const Tokenizer&) = delete;

  const TokenizerSpec& spec() const { return spec_; }
  const Bpe& bpe() const { return bpe_; }
  /// Returns one more than the highest id.
  int32_t size() const { return static_cast<int32_t>(by_id_.size()); }
  /// Returns a hash of all that decides the ids.
  uint64_t key() const { return spec_.key; }
  /// Returns true if a text's ids are just its bytes. Only then may the text be other than UTF-8.
  bool is_bytes() const { return is_bytes_; }
  /// Returns the tokens that go before a whole text, such as a beginning-of-text (BOS) token.
  const std::vector<int32_t>& prefix() const { return spec_.prefix; }

  /// Returns the text's tokens, without the prefix.
  std::vector<int32_t> encode(std::string_view text, Place place = Place::kStart) const;
  /// Returns the token's bytes in the middle of a text, which need not be whole characters. There are none if no token
  /// has that id.
  std::string_view decode(int32_t token) const;
  /// Returns the bytes of a whole text, which lacks the space that the tokenizer put before it.
  std::string decode(std::span<const int32_t> tokens) const;
  /// Returns the id of the added token that is spelled so.
  std::optional<int32_t> find_added(std::string_view spelling) const;
  /// Returns how a text spells the token if it is an added one, and otherwise nothing.
  std::string_view added_spelling(int32_t token) const;

  /// Returns an offset from `from` on at which valid UTF-8 can be cut without changing its tokens, or else its size.
  /// What follows a cut is encoded as Place::kContinued.
  size_t next_cut(std::string_view text, size_t from) const;

 private:
  struct Entry {
    std::string bytes;
    bool is_marked = false;  // Its spaces are written as space marks.
    const AddedToken* added = nullptr;
  };

  Entry entry_of(std::string_view spelling) const;
  bool can_cut(std::string_view left, std::string_view right, Place place) const;

  TokenizerSpec spec_;
  WordCutter words_;
  Bpe bpe_;
  Pattern word_end_;
  std::vector<Entry> by_id_;
  std::unordered_map<std::string_view, int32_t> added_ids_;
  bool is_bytes_;
};

}  // namespace fsdp::data
