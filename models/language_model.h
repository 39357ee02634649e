#pragma once

#include <optional>

#include "models/config.h"
#include "models/stack.h"

namespace fsdp::models {

/// A causal language model whose parameters have their Hugging Face names and layouts.
class LanguageModel : public Stack {
 public:
  /// From int32 tokens of [batch, length] to logits of [batch, length, vocabulary].
  virtual nn::Variable forward(const nn::Variable& tokens) const = 0;

  /// Another like it, which is not sharded.
  virtual nn::Handle<LanguageModel> twin() const = 0;

  virtual int64_t vocabulary() const = 0;
  /// The longest input.
  virtual int64_t context() const = 0;

  /// The parameter that a checkpoint's tensor holds, or nothing if it is to be ignored.
  virtual std::optional<std::string> parameter_name(const std::string& stored) const = 0;
  /// The class that transformers loads it as.
  virtual std::string_view architecture() const = 0;
};

/// Declares the model that the config's model_type selects. `dropout` overrides all of its probabilities.
nn::Handle<LanguageModel> make_language_model(const Config& config, std::optional<float> dropout = {});

}  // namespace fsdp::models
