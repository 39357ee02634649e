#include "models/llama.h"

#include "fsdp/nn/layers.h"
#include "fsdp/nn/transformer.h"
#include "runtime/check.h"

namespace fsdp::models {
namespace {

using nn::Handle;
using nn::Variable;

class LlamaBlock : public nn::Module {
 public:
  explicit LlamaBlock(const LlamaOptions& options) : options_(options) {}

  Variable forward(const Variable& input, const nn::RopeAngles& angles) const {
    const Variable x = out_(attend(attention_norm_(input), angles), /*residual=*/input);
    return down_(expand(mlp_norm_(x)), /*residual=*/x);
  }

 private:
  // Each projection is a statement of its own: the order of operations is that of the sums in backward, and compilers
  // differ in the order of arguments.

  Variable attend(const Variable& x, const nn::RopeAngles& angles) const {
    const Variable q = nn::rope(query_(x), angles);
    const Variable k = nn::rope(key_(x), angles);
    const Variable v = value_(x);
    return nn::attention(q, k, v, {.heads = options_.heads, .dropout = dropout_->probability()});
  }

  Variable expand(const Variable& x) const {
    const Variable gate = gate_(x);
    return nn::swiglu(gate, up_(x));
  }

  Handle<nn::RmsNorm> norm(const char* name) {
    return add_module<nn::RmsNorm>(name, options_.width, options_.norm_epsilon);
  }

  Handle<nn::Linear> projection(const char* name, int64_t inputs, int64_t outputs, bool bias) {
    return add_module<nn::Linear>(name, inputs, outputs,
                                  nn::LinearOptions{.bias = bias, .init = Init::normal(options_.init_deviation)});
  }

  Handle<nn::Linear> to_heads(const char* name, int64_t heads) {
    return projection(name, options_.width, heads * options_.head_size, options_.qkv_bias);
  }

  Handle<nn::Linear> to_hidden(const char* name) {
    return projection(name, options_.width, options_.hidden_width, options_.mlp_bias);
  }

  LlamaOptions options_;
  Handle<nn::RmsNorm> attention_norm_ = norm("input_layernorm");
  Handle<nn::Linear> query_ = to_heads("self_attn.q_proj", options_.heads);
  Handle<nn::Linear> key_ = to_heads("self_attn.k_proj", options_.key_value_heads);
  Handle<nn::Linear> value_ = to_heads("self_attn.v_proj", options_.key_value_heads);
  Handle<nn::Linear> out_ =
      projection("self_attn.o_proj", options_.heads* options_.head_size, options_.width, options_.output_bias);
  Handle<nn::Dropout> dropout_ = add_module<nn::Dropout>("self_attn.dropout", options_.attention_dropout);
  Handle<nn::RmsNorm> mlp_norm_ = norm("post_attention_layernorm");
  Handle<nn::Linear> gate_ = to_hidden("mlp.gate_proj");
  Handle<nn::Linear> up_ = to_hidden("mlp.up_proj");
  Handle<nn::Linear> down_ = projection("mlp.down_proj", options_.hidden_width, options_.width, options_.mlp_bias);
};

class Llama final : public LanguageModel {
 public:
  explicit Llama(const LlamaOptions& options) : options_(options) {
    if (options.tied_head) return;
    make_own_unit(tokens_);
    make_own_unit(head_);
  }

  Variable forward(const Variable& tokens) const override {
    require(tokens.shape().dims() == 2 && tokens.shape()[1] <= context(),
            "{} takes tokens as [batch, length], with a length of at most {}, not {}", architecture(), context(),
            tokens.shape());
    const nn::RopeAngles angles = rope_.angles(tokens.context(), tokens.shape()[1]);
    Variable x = tokens_(tokens);
    for (const auto& block : blocks_) x = block(x, angles);
    return head_(norm_(x));
  }

  Handle<LanguageModel> twin() const override { return make_llama(options_); }
  int64_t vocabulary() const override { return options_.vocabulary; }
  int64_t context() const override { return options_.context; }
  std::string_view architecture() const override { return options_.architecture; }

  std::optional<std::string> parameter_name(const std::string& stored) const override {
    if (stored.ends_with("rotary_emb.inv_freq")) return {};  // Older files hold it, and it follows from the config.
    return stored.starts_with("model.") || stored.starts_with("lm_head.") ? stored : "model." + stored;
  }

 private:
  Handle<nn::Linear> make_head() {
    if (options_.tied_head) return add_module<nn::Linear>("lm_head", tokens_->weight);
    const nn::LinearOptions untied{.bias = false, .init = Init::normal(options_.init_deviation)};
    return add_module<nn::Linear>("lm_head", options_.width, options_.vocabulary, untied);
  }

  LlamaOptions options_;
  nn::RopeTable rope_ =
      nn::RopeTable::from_frequencies(options_.head_size, rope_frequencies(options_.rope, options_.head_size));
  Handle<nn::Embedding> tokens_ =
      add_module<nn::Embedding>("model.embed_tokens", options_.vocabulary, options_.width,
                                Init::normal(options_.init_deviation), options_.padding_token);
  std::vector<Handle<LlamaBlock>> blocks_ = add_blocks<LlamaBlock>("model.layers", options_.layers, options_);
  Handle<nn::RmsNorm> norm_ = add_module<nn::RmsNorm>("model.norm", options_.width, options_.norm_epsilon);
  Handle<nn::Linear> head_ = make_head();
};

void read_heads(const Config& config, LlamaOptions& options) {
  constexpr int64_t kMaxHeadSize = 4096;
  options.heads = config.count({"num_attention_heads"}, options.heads, kMaxExtent);
  options.key_value_heads = config.count({"num_key_value_heads"}, options.heads, kMaxExtent);
  require(options.width % options.heads == 0,
          "{}: hidden_size is {}, and must be a multiple of num_attention_heads, which is {}", config.origin(),
          options.width, options.heads);
  require(options.heads % options.key_value_heads == 0,
          "{}: num_attention_heads is {}, and must be a multiple of num_key_value_heads, which is {}", config.origin(),
          options.heads, options.key_value_heads);
  options.head_size = config.count({"head_dim"}, options.width / options.heads, kMaxHeadSize);
  require(options.head_size % 2 == 0 && options.head_size <= kMaxHeadSize,
          "{}: head_dim, or else hidden_size / num_attention_heads, is {}, and must be even and at most {}",
          config.origin(), options.head_size, kMaxHeadSize);
  require(options.heads * options.head_size <= kMaxExtent,
          "{}: num_attention_heads times head_dim is {}, and must be at most {}", config.origin(),
          options.heads * options.head_size, kMaxExtent);
}

/// The settings that the families share. `options` holds the family's defaults.
LlamaOptions read_options(const Config& config, LlamaOptions options) {
  const std::string activation = config.text("hidden_act", "silu");
  if (activation != "silu" && activation != "swish") config.refuse_other_than("hidden_act", "silu");
  if (config.count({"pretraining_tp"}, 1, kMaxExtent) != 1) config.refuse_other_than("pretraining_tp", "1");
  if (config.flag("use_sliding_window", false)) config.refuse_other_than("use_sliding_window", "false");
  for (const std::string& type : config.texts("layer_types")) {
    if (type != "full_attention") config.refuse_other_than("layer_types", "full_attention throughout");
  }

  options.layers = config.count({"num_hidden_layers"}, options.layers, kMaxLayers);
  options.width = config.count({"hidden_size"}, options.width, kMaxExtent);
  options.hidden_width = config.count({"intermediate_size"}, options.hidden_width, kMaxExtent);
  options.context = config.count({"max_position_embeddings"}, options.context, kMaxExtent);
  options.vocabulary = config.count({"vocab_size"}, options.vocabulary, kMaxExtent);
  read_heads(config, options);
  options.rope = read_rope_options(config, options.context);
  options.norm_epsilon = config.number("rms_norm_eps", options.norm_epsilon, 1);
  options.init_deviation = config.number("initializer_range", options.init_deviation, 100);
  options.attention_dropout = config.number("attention_dropout", 0, 1);
  options.tied_head = config.flag("tie_word_embeddings", false);
  options.padding_token = config.index("pad_token_id", static_cast<int32_t>(options.vocabulary));
  return options;
}

}  // namespace

LlamaOptions read_llama_options(const Config& config) {
  const bool attention_bias = config.flag("attention_bias", false);
  return read_options(
      config, {.qkv_bias = attention_bias, .output_bias = attention_bias, .mlp_bias = config.flag("mlp_bias", false)});
}

LlamaOptions read_qwen2_options(const Config& config) {
  return read_options(config, {.hidden_width = 22016,
                               .context = 32768,
                               .vocabulary = 151936,
                               .qkv_bias = true,
                               .architecture = "Qwen2ForCausalLM"});
}

Handle<LanguageModel> make_llama(const LlamaOptions& options) { return nn::make<Llama>(options); }

}  // namespace fsdp::models
