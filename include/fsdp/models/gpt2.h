#pragma once

#include "fsdp/models/model.h"

namespace fsdp::models {

/// The defaults are GPT-2 124M's, without its dropout.
struct Gpt2Options {
  int64_t layers = 12;
  int64_t heads = 12;
  int64_t width = 768;
  int64_t hidden_width = 4 * width;
  int64_t context = 1024;
  int64_t vocabulary = 50257;
  Activation activation = Activation::kGeluTanh;
  float norm_epsilon = 1e-5F;
  float init_deviation = 0.02F;
  float embedding_dropout = 0;
  float attention_dropout = 0;
  float residual_dropout = 0;
  bool tied_head = true;
};

/// Reads a config of the model_type gpt2, and refuses a setting that it could only approximate.
Gpt2Options read_gpt2_options(const Config& config);

/// Causal self-attention and an MLP, each after a LayerNorm and with a residual connection.
class Gpt2Block : public nn::Module {
 public:
  explicit Gpt2Block(const Gpt2Options& options);

  /// The input and the result are [batch, length, width].
  nn::Variable forward(const nn::Variable& input, const nn::Documents& documents = {},
                       nn::KvCache* cache = nullptr) const;

 private:
  nn::Variable attend(const nn::Variable& qkv, const nn::Documents& documents, nn::KvCache* cache) const;
  nn::Variable add_to_stream(const nn::Variable& stream, const nn::Handle<nn::Linear>& project,
                             const nn::Variable& x) const;

  int64_t heads_;
  Activation activation_;
  nn::Handle<nn::LayerNorm> attention_norm_, mlp_norm_;
  nn::Handle<nn::Linear> qkv_, out_, up_, down_;
  nn::Handle<nn::Dropout> attention_dropout_, residual_dropout_;
};

class Gpt2 : public LanguageModel {
 public:
  explicit Gpt2(const Gpt2Options& options = {});

  const Gpt2Options& options() const { return options_; }
  int64_t vocabulary() const override { return options_.vocabulary; }
  int64_t context() const override { return options_.context; }
  bool continues(int64_t /*past_length*/, int64_t /*length*/) const override { return true; }
  nn::Handle<LanguageModel> twin() const override { return nn::make<Gpt2>(options_); }
  std::optional<std::string> parameter_name(const std::string& stored) const override;

 protected:
  Hidden hidden_states(const nn::Variable& tokens, const nn::Documents& documents, Past* past) const override;

 private:
  class Positions;

  Gpt2Options options_;
  nn::Handle<nn::Embedding> tokens_;
  nn::Handle<Positions> positions_;
  nn::Handle<nn::Dropout> dropout_;
  std::vector<nn::Handle<Gpt2Block>> layers_;
  nn::Handle<nn::LayerNorm> norm_;
};

}  // namespace fsdp::models
