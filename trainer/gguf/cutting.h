// How llama.cpp can be told to cut text as a tokenizer.json does, before BPE. It reads no patterns or flags from a
// file, and knows a few of them by name.
#pragma once

#include "data/tokenizer/model_tokenizer.h"

namespace fsdp::gguf {

struct Cutting {
  std::string pre_tokenizer = "default";
  bool adds_space = false;      // A space goes before the text, and after each added token.
  bool strips_as_phi3 = false;  // Nearly all added tokens take in the white space after them.
  std::vector<std::string> warnings{};
};

/// Throws if there is no such way.
Cutting choose_cutting(data::ModelTokenizer& model);

/// Throws an Error which says that the tokenizer has `what`.
[[noreturn]] void refuse_tokenizer(std::string_view what);

}  // namespace fsdp::gguf
