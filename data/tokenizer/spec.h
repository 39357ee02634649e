// Hugging Face's tokenizer.json, as far as it describes byte-pair encoding (BPE).
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "data/tokenizer/pattern.h"
#include "data/tokenizer/unicode.h"
#include "io/json.h"

namespace fsdp::data {

inline constexpr int32_t kByteTokens = 256;
inline constexpr int32_t kMaxVocabulary = 1 << 22;
inline constexpr size_t kMaxAddedTokenBytes = 256;
inline constexpr int32_t kNoToken = -1;

/// SentencePiece writes this character, U+2581, for a space.
inline constexpr std::string_view kSpaceMark = "\u2581";
/// The ByteLevel pre-tokenizer cuts text into words by this pattern.
inline constexpr std::string_view kGpt2Words =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
/// Mistral's Tekken tokenizer does so by this one.
inline constexpr std::string_view kTekkenWords =
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+)"
    R"(|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*)"
    R"(|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

struct Token {
  std::string spelling;  // This is as the file has it.
  std::string bytes;     // This is the part of a word that the token stands for. It is empty if there can be none.
  int32_t id = 0;
};

struct Merge {
  int32_t left, right, result;
};

/// A token, such as <|endoftext|>, that stands whole wherever a text spells it.
struct AddedToken {
  std::string content;
  int32_t id = kNoToken;
  bool special = false;
  bool normalized = false;              // It is normalized, and found in the normalized text.
  bool lstrip = false, rstrip = false;  // It takes in the white space before or after it.
  bool single_word = false;             // It does not count beside a letter, a digit or an underscore.

  bool operator==(const AddedToken&) const = default;
};

struct Prepend {
  std::string text;

  bool operator==(const Prepend&) const = default;
};

struct Replace {
  Pattern pattern;
  std::string content;

  bool operator==(const Replace&) const = default;
};

using Normalizer = std::variant<NormalForm, Prepend, Replace>;

struct Splitter {
  /// Says what becomes of the matches, or with `invert` of what lies between them.
  enum class Behavior { kRemoved, kIsolated, kMergedWithPrevious, kMergedWithNext, kContiguous };

  Pattern pattern;
  Behavior behavior = Behavior::kIsolated;
  bool invert = false;

  bool operator==(const Splitter&) const = default;
};

/// Writes `mark` for each space, and puts one before a piece of text that does not start with one.
struct Metaspace {
  enum class Prepends { kNever, kFirst, kAlways };

  std::string mark;
  Prepends prepends = Prepends::kAlways;

  bool operator==(const Metaspace&) const = default;
};

using PreTokenizer = std::variant<Splitter, Metaspace>;

/// How the tokens of a vocabulary that is not byte-level turn back into text.
struct DecoderSpec {
  /// Says which spaces a whole text loses.
  enum class Strips { kNothing, kFirstSpace, kMarksOfFirstToken };

  std::string space_mark{};    // It is empty if nothing stands for a space.
  bool byte_fallback = false;  // A token such as <0x0A> is that byte.
  Strips strips = Strips::kNothing;
  bool joins_with_spaces = false;  // The library does this for a file that has no decoder.
};

/// What decides a text's tokens, in the order in which it applies.
struct TokenizerSpec {
  std::vector<AddedToken> added{};
  std::vector<Normalizer> normalizers{};       // These change the text between the added tokens.
  std::vector<PreTokenizer> pre_tokenizers{};  // Each in turn cuts the rest further, into words.
  std::vector<Token> vocabulary{};
  bool byte_level = false;  // A word starts as the tokens of its bytes. Otherwise it starts as those of its characters.
  bool ignore_merges = false;     // A word that is in the vocabulary is that token.
  bool byte_fallback = false;     // A character that has no token becomes the tokens of its bytes, such as <0x0A>.
  int32_t unknown = kNoToken;     // Failing that it becomes this, and failing that it is dropped.
  bool fuse_unknown = false;      // Several in a row become one.
  std::vector<Merge> merges{};    // Earlier merges apply first.
  std::vector<int32_t> prefix{};  // These tokens start every text.
  DecoderSpec decoder{};

  uint64_t key = 0;  // This is a hash of all the above.
};

/// Refuses by name whatever it could only approximate. `origin` starts the messages.
TokenizerSpec parse_tokenizer_json(std::string_view text, std::string_view origin);

/// Reads an entry of added_tokens, but for its id.
AddedToken parse_added_token(const Json& entry);

/// Returns the byte that a token such as <0x0A> stands for.
std::optional<unsigned char> fallback_byte(std::string_view spelling);

/// Returns true if a text's ids are just its bytes.
bool maps_bytes_to_themselves(const TokenizerSpec& spec);

/// Returns the tokenizer.json whose ids are the bytes of the text.
std::string byte_tokenizer_json();

}  // namespace fsdp::data
