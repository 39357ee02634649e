#pragma once

#include <array>
#include <unordered_map>

#include "data/tokenizer/spec.h"

namespace fsdp::data {

/// Byte-pair encoding of single words. It refers to the spec's strings, so that must outlive it.
class Bpe {
 public:
  explicit Bpe(const TokenizerSpec& spec);

  /// Appends the tokens of a word of less than 2 GiB.
  void encode(std::string_view word, std::vector<int32_t>& tokens) const;

 private:
  struct Rule {
    int32_t rank, result;
  };

  const Rule* find_rule(int32_t left, int32_t right) const;
  void merge(std::string_view word, std::vector<int32_t>& tokens) const;

  std::array<int32_t, kByteTokens> byte_ids_{};
  std::unordered_map<uint64_t, Rule> rules_;
  /// The words that come out as one token. Most of any text is these, so no cache is needed, and threads share nothing
  /// that changes.
  std::unordered_map<std::string_view, int32_t> whole_words_;
};

}  // namespace fsdp::data
