#pragma once

#include "data/tokenizer/model_tokenizer.h"
#include "fsdp/tokenizer.h"

namespace fsdp {

/// How private code gets behind a public Tokenizer. Unlike that, the result is for one thread at a time.
struct TokenizerAccess {
  static data::ModelTokenizer& model(const Tokenizer& tokenizer);
};

}  // namespace fsdp
