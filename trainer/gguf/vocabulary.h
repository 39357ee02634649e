#pragma once

#include "data/tokenizer/model_tokenizer.h"
#include "trainer/gguf/plan.h"

namespace fsdp::gguf {

/// Adds the tokenizer, the chat templates and the stop tokens of a model with `vocabulary` embeddings, and its name,
/// since llama.cpp's tokenizer heeds that. Refuses by name what that tokenizer cannot do.
void plan_vocabulary(data::ModelTokenizer& model, int64_t vocabulary, Plan& plan);

}  // namespace fsdp::gguf
