// Llama, and the families that differ from it in settings only: SmolLM2 and Qwen2.
#pragma once

#include "fsdp/models/model.h"
#include "fsdp/nn/transformer.h"

namespace fsdp::models {

/// The frequencies of rotary position embeddings (RoPE), with the scaling that extends a model's context.
struct RopeOptions {
  /// Llama 3 scales only the slow pairs. A pair that makes fewer than `low_frequency_factor` rotations within
  /// `original_context` is scaled in full, and one that makes more than `high_frequency_factor` is not scaled. The
  /// pairs between them get a blend.
  struct Llama3 {
    double original_context, low_frequency_factor, high_frequency_factor;
  };

  double theta = 10000;
  double factor = 1;  // Linear scaling divides the frequencies by it.
  std::optional<Llama3> llama3{};
};

/// Reads RoPE as transformers 4 or 5 spells it, and refuses a rope_type that it lacks. `context` is the model's.
RopeOptions read_rope_options(const Config& config, int64_t context);

/// Returns the frequency of each of a head's head_size / 2 pairs, in radians per position.
std::vector<double> rope_frequencies(const RopeOptions& options, int64_t head_size);

/// The defaults are Llama 2 7B's, as they are in transformers.
struct LlamaOptions {
  int64_t layers = 32;
  int64_t heads = 32;
  /// Fewer than `heads` gives grouped-query attention (GQA), and 1 gives multi-query attention (MQA).
  int64_t key_value_heads = heads;
  int64_t width = 4096;
  int64_t head_size = width / heads;
  int64_t hidden_width = 11008;
  int64_t context = 2048;
  int64_t vocabulary = 32000;
  RopeOptions rope{};
  float norm_epsilon = 1e-6F;
  float init_deviation = 0.02F;
  float attention_dropout = 0;
  /// Llama gives a bias to all four projections of attention, or to none. A model with `qkv_bias` alone is a Qwen2.
  /// Any other choice is refused, since no config could describe it.
  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  bool tied_head = false;
  std::optional<int32_t> padding_token{};  // Looking this token up gives its embedding no gradient.
};

/// These read a config of the model_type llama or qwen2, and refuse a setting that they could only approximate.
LlamaOptions read_llama_options(const Config& config);
LlamaOptions read_qwen2_options(const Config& config);

/// Causal self-attention with RoPE and a SwiGLU MLP, each after an RMSNorm and with a residual connection.
class LlamaBlock : public nn::Module {
 public:
  explicit LlamaBlock(const LlamaOptions& options);

  /// The input and the result are [batch, length, width].
  nn::Variable forward(const nn::Variable& input, const nn::RopeAngles& angles,
                       const nn::Documents& documents = {}) const;

 private:
  nn::Variable attend(const nn::Variable& x, const nn::RopeAngles& angles, const nn::Documents& documents) const;
  nn::Variable expand(const nn::Variable& x) const;

  int64_t heads_;
  nn::Handle<nn::RmsNorm> attention_norm_, mlp_norm_;
  nn::Handle<nn::Linear> query_, key_, value_, out_, gate_, up_, down_;
  nn::Handle<nn::Dropout> dropout_;
};

class Llama : public LanguageModel {
 public:
  explicit Llama(const LlamaOptions& options = {});

  const LlamaOptions& options() const { return options_; }
  int64_t vocabulary() const override { return options_.vocabulary; }
  int64_t context() const override { return options_.context; }
  nn::Handle<LanguageModel> twin() const override { return nn::make<Llama>(options_); }
  std::optional<std::string> parameter_name(const std::string& stored) const override;

 protected:
  nn::Variable hidden_states(const nn::Variable& tokens, const nn::Documents& documents) const override;

 private:
  LlamaOptions options_;
  nn::RopeTable rope_;
  nn::Handle<nn::Embedding> tokens_;
  std::vector<nn::Handle<LlamaBlock>> layers_;
  nn::Handle<nn::RmsNorm> norm_;
};

}  // namespace fsdp::models
