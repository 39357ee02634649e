#include "models/gpt2.h"

#include <cmath>

#include "fsdp/nn/layers.h"
#include "runtime/check.h"

namespace fsdp::models {
namespace {

using nn::Handle;
using nn::Variable;

/// GPT-2 stores its matrices as [inputs, outputs]. Keeping that lets each rank load its shard as one range of the file.
nn::LinearOptions projection(float deviation) {
  return {.layout = nn::WeightLayout::kInOut, .init = Init::normal(deviation)};
}

/// Smaller, so that the residual stream's variance does not grow with depth.
nn::LinearOptions residual_projection(const Gpt2Options& options) {
  return projection(options.init_deviation / std::sqrt(2 * static_cast<float>(options.layers)));
}

class Positions : public nn::Module {
 public:
  Positions(int64_t count, int64_t width, Init init) : weight_(add_parameter("weight", {count, width}, init)) {}

  Variable forward(const Variable& x) const { return x + nn::slice(weight_, 0, x.shape()[1]); }

 private:
  nn::Parameter weight_;
};

class Gpt2Block : public nn::Module {
 public:
  explicit Gpt2Block(const Gpt2Options& options) : options_(options) {}

  Variable forward(const Variable& input) const {
    const Variable mixed = nn::causal_attention(qkv_(norm1_(input)), options_.heads, attention_dropout_->probability());
    const Variable x = add_to_stream(input, out_, mixed);
    return add_to_stream(x, down_, up_(norm2_(x), options_.activation));
  }

 private:
  Variable add_to_stream(const Variable& stream, const Handle<nn::Linear>& project, const Variable& x) const {
    return dropout_->probability() == 0 ? project(x, stream) : stream + dropout_(project(x));
  }

  Handle<nn::LayerNorm> norm(const char* name) {
    return add_module<nn::LayerNorm>(name, options_.width, options_.norm_epsilon);
  }

  Handle<nn::Linear> from_stream(const char* name, int64_t outputs) {
    return add_module<nn::Linear>(name, options_.width, outputs, projection(options_.init_deviation));
  }

  Handle<nn::Linear> to_stream(const char* name, int64_t inputs) {
    return add_module<nn::Linear>(name, inputs, options_.width, residual_projection(options_));
  }

  Gpt2Options options_;
  Handle<nn::LayerNorm> norm1_ = norm("ln_1");
  Handle<nn::Linear> qkv_ = from_stream("attn.c_attn", 3 * options_.width);
  Handle<nn::Linear> out_ = to_stream("attn.c_proj", options_.width);
  Handle<nn::LayerNorm> norm2_ = norm("ln_2");
  Handle<nn::Linear> up_ = from_stream("mlp.c_fc", options_.hidden_width);
  Handle<nn::Linear> down_ = to_stream("mlp.c_proj", options_.hidden_width);
  Handle<nn::Dropout> attention_dropout_ = add_module<nn::Dropout>("attn.attn_dropout", options_.attention_dropout);
  Handle<nn::Dropout> dropout_ = add_module<nn::Dropout>("dropout", options_.residual_dropout);
};

class Gpt2 final : public LanguageModel {
 public:
  explicit Gpt2(const Gpt2Options& options) : options_(options) {
    if (options.tied_head) return;
    make_own_unit(tokens_);
    make_own_unit(head_);
  }

  Variable forward(const Variable& tokens) const override {
    require(tokens.shape().dims() == 2 && tokens.shape()[1] <= context(),
            "GPT-2 takes tokens as [batch, length], with a length of at most {}, not {}", context(), tokens.shape());
    Variable x = dropout_(positions_(tokens_(tokens)));
    for (const auto& block : blocks_) x = block(x);
    return head_(norm_(x));
  }

  Handle<LanguageModel> twin() const override { return make_gpt2(options_); }
  int64_t vocabulary() const override { return options_.vocabulary; }
  int64_t context() const override { return options_.context; }
  std::string_view architecture() const override { return "GPT2LMHeadModel"; }

  std::optional<std::string> parameter_name(const std::string& stored) const override {
    if (stored.ends_with(".attn.bias") || stored.ends_with(".attn.masked_bias")) return {};  // The causal mask.
    return stored.starts_with("transformer.") || stored.starts_with("lm_head.") ? stored : "transformer." + stored;
  }

 private:
  template <class Table>
  Handle<Table> table(const char* name, int64_t count) {
    return add_module<Table>(name, count, options_.width, Init::normal(options_.init_deviation));
  }

  Handle<nn::Linear> make_head() {
    if (options_.tied_head) return add_module<nn::Linear>("lm_head", tokens_->weight);
    const nn::LinearOptions untied{.bias = false, .init = Init::normal(options_.init_deviation)};
    return add_module<nn::Linear>("lm_head", options_.width, options_.vocabulary, untied);
  }

  Gpt2Options options_;
  Handle<nn::Embedding> tokens_ = table<nn::Embedding>("transformer.wte", options_.vocabulary);
  Handle<Positions> positions_ = table<Positions>("transformer.wpe", options_.context);
  Handle<nn::Dropout> dropout_ = add_module<nn::Dropout>("transformer.drop", options_.embedding_dropout);
  std::vector<Handle<Gpt2Block>> blocks_ = add_blocks<Gpt2Block>("transformer.h", options_.layers, options_);
  Handle<nn::LayerNorm> norm_ = add_module<nn::LayerNorm>("transformer.ln_f", options_.width, options_.norm_epsilon);
  Handle<nn::Linear> head_ = make_head();
};

Activation read_activation(const Config& config) {
  const std::string name = config.text("activation_function", "gelu_new");
  if (name == "gelu_new" || name == "gelu_pytorch_tanh" || name == "gelu_fast") return Activation::kGeluTanh;
  if (name == "gelu") return Activation::kGelu;
  if (name == "relu") return Activation::kRelu;
  config.refuse("activation_function", "gelu_new, gelu_pytorch_tanh, gelu_fast, gelu or relu");
}

}  // namespace

Gpt2Options read_gpt2_options(const Config& config) {
  constexpr float kUsualDropout = 0.1F;
  for (const char* key : {"add_cross_attention", "scale_attn_by_inverse_layer_idx"}) {
    if (config.flag(key, false)) config.refuse_other_than(key, "false");
  }
  if (!config.flag("scale_attn_weights", true)) config.refuse_other_than("scale_attn_weights", "true");

  Gpt2Options options;
  options.layers = config.count({"num_hidden_layers", "n_layer"}, options.layers, kMaxLayers);
  options.heads = config.count({"num_attention_heads", "n_head"}, options.heads, kMaxExtent);
  options.width = config.count({"hidden_size", "n_embd"}, options.width, kMaxExtent);
  options.hidden_width = config.count({"n_inner"}, 4 * options.width, kMaxExtent);
  options.context = config.count({"max_position_embeddings", "n_positions"}, options.context, kMaxExtent);
  options.vocabulary = config.count({"vocab_size"}, options.vocabulary, kMaxExtent);
  options.activation = read_activation(config);
  options.norm_epsilon = config.number("layer_norm_epsilon", options.norm_epsilon, 1);
  options.init_deviation = config.number("initializer_range", options.init_deviation, 100);
  options.embedding_dropout = config.number("embd_pdrop", kUsualDropout, 1);
  options.attention_dropout = config.number("attn_pdrop", kUsualDropout, 1);
  options.residual_dropout = config.number("resid_pdrop", kUsualDropout, 1);
  options.tied_head = config.flag("tie_word_embeddings", true);
  require(options.width % options.heads == 0, "{}: n_embd is {}, and must be a multiple of n_head, which is {}",
          config.origin(), options.width, options.heads);
  return options;
}

Handle<LanguageModel> make_gpt2(const Gpt2Options& options) { return nn::make<Gpt2>(options); }

}  // namespace fsdp::models
