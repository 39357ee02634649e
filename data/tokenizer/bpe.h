#pragma once

#include <array>
#include <unordered_map>
#include <unordered_set>

#include "data/tokenizer/spec.h"

namespace fsdp::data {

/// Byte-pair encoding of single words. A word's letters are its bytes if the spec is byte-level, and otherwise its
/// characters. It refers to the spec, so that must outlive it.
class Bpe {
 public:
  explicit Bpe(const TokenizerSpec& spec);

  /// Appends the tokens of a word of less than 2 GiB.
  void encode(std::string_view word, std::vector<int32_t>& tokens) const;

  /// Appends what the merges alone make of a word. Returns the rank of the last that applied, or else 0.
  int32_t merge(std::string_view word, std::vector<int32_t>& tokens) const;

  /// Removes and returns the start of a word, up to the first place that no merge can span. SentencePiece's
  /// tokenizers take a whole text as one word, which this breaks up again.
  std::string_view take_part(std::string_view& word) const;

 private:
  struct Rule {
    int32_t rank, result;
  };

  char32_t take_letter(std::string_view& word) const;
  int32_t id_of(char32_t letter) const { return letter < letter_ids_.size() ? letter_ids_[letter] : kNoToken; }
  void learn_joints();
  void append_letters(std::string_view word, std::vector<int32_t>& tokens) const;
  const Rule* find_rule(int32_t left, int32_t right) const;

  const TokenizerSpec& spec_;
  std::vector<int32_t> letter_ids_;
  std::array<int32_t, kByteTokens> fallback_ids_{};
  std::unordered_map<uint64_t, Rule> rules_;
  std::unordered_set<uint64_t> joints_;  // Some merge brings each of these pairs of letters together.
  bool unknown_letters_join_ = false;    // What stands in for a letter without a token may affect its neighbours.
  /// The words that come out as one token. Most of any text is these, so no cache is needed, and threads share nothing
  /// that changes.
  std::unordered_map<std::string_view, int32_t> whole_words_;
};

}  // namespace fsdp::data
