// The decoder-only transformer of Llama, Qwen, Mistral, Gemma, Phi and SmolLM, which differ in its options alone.
// family.h reads those from a config.
#pragma once

#include "fsdp/models/model.h"
#include "fsdp/models/rope.h"
#include "fsdp/nn/experts.h"

namespace fsdp::models {

/// How a layer mixes tokens. These are transformers' layer_types, whose linear attention is a gated DeltaNet.
enum class LayerType : uint8_t { kFullAttention, kSlidingAttention, kLinearAttention };

struct LayerOptions {
  LayerType type = LayerType::kFullAttention;
  bool rope = true;
  bool sparse = false;  // Its MLP is a mixture of experts.
};

/// The defaults are Llama 2 7B's, as they are in transformers.
struct DecoderOptions {
  LayerOptions layer(int64_t index) const { return by_layer.empty() ? LayerOptions() : by_layer.at(index); }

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
  std::optional<float> residual_dropout{};  // Only some families have this one.
  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  bool tied_head = false;
  std::optional<int32_t> padding_token{};  // Looking this token up gives its embedding no gradient.
  Gate gate = Gate::kSilu;

  float embedding_scale = 1;
  float norm_offset = 0;                   // Each norm's scale is this plus its weight.
  bool sandwich_norms = false;             // Attention and the MLP have a norm after them as well as before.
  bool fused_projections = false;          // One matrix gives queries, keys and values, and one gives gate and up.
  bool qk_norm = false;                    // Each head of the queries and the keys is normalised before RoPE.
  bool gated_attention = false;            // Each head's query is followed by a sigmoid gate for its result.
  std::optional<float> attention_scale{};  // The default is 1 / sqrt(head_size).

  /// This has an entry for each layer, or none if all are the default. The rest is for the layers that ask for it.
  std::vector<LayerOptions> by_layer{};
  int64_t window = 0;
  std::optional<RopeOptions> sliding_rope{};  // The default is `rope`.
  nn::GatedDeltaNetOptions delta_net{};
  nn::ExpertOptions experts{};
  float balancing_weight = 0;  // Training adds this much of the balancing loss.

  /// The parameters' names start with these, which are longer in a multimodal checkpoint.
  std::string prefix = "model.";
  std::string head_name = "lm_head";
  /// A file's tensors whose names start with one of these, after any "model.", are no part of the language model.
  std::vector<std::string> other_parts{};
};

/// One layer: attention or a DeltaNet, and then an MLP or a mixture of experts, each with its norm and its residual
/// connection.
class DecoderBlock : public nn::Module {
 public:
  DecoderBlock(const DecoderOptions& options, const LayerOptions& layer);

  /// The input and the first result are [batch, length, width]. The second is the routing of a mixture of experts, and
  /// otherwise undefined.
  std::pair<nn::Variable, nn::Variable> forward(const nn::Variable& input, const nn::RopeAngles& angles,
                                                const nn::Documents& documents = {}, Past::Layer* past = nullptr) const;

 private:
  class Attention;
  class Mlp;

  nn::Variable mix_tokens(const nn::Variable& input, const nn::RopeAngles& angles, const nn::Documents& documents,
                          Past::Layer* past) const;
  nn::Variable add_to_stream(const nn::Variable& stream, const nn::Variable& branch,
                             const nn::Handle<nn::RmsNorm>& norm) const;
  /// A branch's last projection can add the residual itself, which saves a kernel, unless anything lies between them.
  bool projections_add() const { return !after_mlp_ && dropout_->probability() == 0; }

  nn::Handle<nn::RmsNorm> before_mixer_, after_mixer_, before_mlp_, after_mlp_;
  nn::Handle<Attention> attention_;
  nn::Handle<nn::GatedDeltaNet> delta_net_;
  nn::Handle<Mlp> mlp_;
  nn::Handle<nn::MixtureOfExperts> experts_;
  nn::Handle<nn::Dropout> dropout_;
};

class Decoder : public LanguageModel {
 public:
  struct StoredShape {
    Shape shape;
    DType dtype;
  };

  explicit Decoder(DecoderOptions options = {});

  const DecoderOptions& options() const { return options_; }
  int64_t vocabulary() const override { return options_.vocabulary; }
  int64_t context() const override { return options_.context; }
  bool continues(int64_t past_length, int64_t length) const override;
  nn::Handle<LanguageModel> twin() const override;
  std::optional<std::string> parameter_name(const std::string& stored) const override;

  /// Takes a checkpoint's tensors, and keeps those of its other parts, such as a vision tower, so that they reach every
  /// checkpoint and export. They are a frozen unit that is never gathered. Without this call, loading ignores them.
  void keep_other_parts(std::map<std::string, StoredShape> stored);

 protected:
  Hidden hidden_states(const nn::Variable& tokens, const nn::Documents& documents, Past* past) const override;

 private:
  bool in_other_part(std::string_view stored) const;
  void report_routing(Hidden& hidden, const std::vector<nn::Variable>& routings, int64_t tokens) const;

  DecoderOptions options_;
  nn::RopeTable rope_, sliding_rope_;
  std::map<std::string, StoredShape> kept_;
  nn::Handle<nn::Embedding> tokens_;
  std::vector<nn::Handle<DecoderBlock>> layers_;
  nn::Handle<nn::RmsNorm> norm_;
};

}  // namespace fsdp::models
