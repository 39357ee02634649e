// Hugging Face's tokenizer.json, as far as it describes byte-level BPE.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace fsdp::data {

inline constexpr int32_t kByteTokens = 256;
inline constexpr int32_t kMaxVocabulary = 1 << 22;
inline constexpr size_t kMaxAddedTokenBytes = 256;

struct Token {
  std::string bytes;
  int32_t id = 0;
};

struct Merge {
  int32_t left, right, result;
};

/// What decides a text's tokens, in the order in which it applies.
struct TokenizerSpec {
  std::vector<Token> added;                // These are found in the text as it is.
  bool nfc = false;                        // The text between them is normalized.
  std::vector<Token> added_normalized;     // These are found in the normalized text.
  std::vector<std::string_view> patterns;  // Each in turn cuts the rest, before and after its matches, into words.
  std::vector<Token> vocabulary;           // A word starts as the tokens of its bytes. Those without one are dropped.
  bool ignore_merges = false;              // A word that is in the vocabulary is that token.
  std::vector<Merge> merges;               // Earlier merges apply first.
  std::vector<int32_t> prefix;             // These tokens start every text.
};

/// Refuses by name whatever it could only approximate. `origin` starts the messages.
TokenizerSpec parse_tokenizer_json(std::string_view text, std::string_view origin);

/// Returns the tokenizer.json whose ids are the bytes of the text.
std::string byte_tokenizer_json();

}  // namespace fsdp::data
