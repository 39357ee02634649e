#pragma once

#include "data/tokenizer/added_tokens.h"

namespace fsdp::data {

/// Says where a piece of text stands, which decides whether a space mark goes before it.
enum class Place {
  kStart,       // It starts the text.
  kAfterBreak,  // It follows an added token or the end of a word.
  kContinued,   // It goes on from text that was tokenized before.
};

/// Cuts text into added tokens and normalized words: all of a tokenizer that comes before BPE. It refers to the spec,
/// which must outlive it. Threads may share it.
class WordCutter {
 public:
  explicit WordCutter(const TokenizerSpec& spec);

  struct Sink {
    std::function<void(int32_t)> added_token;
    std::function<void(std::string_view)> word;
  };
  /// Passes the parts of valid UTF-8 to the sink, in order.
  void cut(std::string_view text, Place place, const Sink& sink) const;

  /// Returns true if the place between two excerpts of a text is a seam of every pattern. See Matcher::is_seam.
  bool is_seam(std::string left, std::string right) const;

  /// Returns what the text must have, once it is normalized, for the token to be found in it.
  std::string spelling_in_text(const AddedToken& token) const;

 private:
  std::string normalize(std::string_view text, Place place, Matcher& matcher) const;

  const TokenizerSpec& spec_;
  AddedTokens added_, added_normalized_;
};

}  // namespace fsdp::data
