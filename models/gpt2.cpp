#include "fsdp/models/gpt2.h"

#include <nlohmann/json.hpp>

#include <cmath>

#include "models/check.h"

namespace fsdp::models {
namespace {

using nn::Handle;
using nn::Variable;

/// GPT-2 stores its matrices as [inputs, outputs]. Keeping that lets each rank load its shard as one range of the file.
nn::LinearOptions projection(float deviation) {
  return {.layout = nn::WeightLayout::kInOut, .init = Init::normal(deviation)};
}

Activation read_activation(const Config& config) {
  const std::string name = config.text("activation_function", "gelu_new");
  if (name == "gelu_new" || name == "gelu_pytorch_tanh" || name == "gelu_fast") return Activation::kGeluTanh;
  if (name == "gelu") return Activation::kGelu;
  if (name == "relu") return Activation::kRelu;
  config.refuse("activation_function", "gelu_new, gelu_pytorch_tanh, gelu_fast, gelu or relu");
}

/// Returns the text of a config.json from which transformers builds the same model.
std::string write_config(const Gpt2Options& options) {
  const std::map<Activation, const char*> activations{
      {Activation::kGeluTanh, "gelu_new"}, {Activation::kGelu, "gelu"}, {Activation::kRelu, "relu"}};
  const auto activation = activations.find(options.activation);
  require(activation != activations.end(), "GPT-2 has no such activation. Give kGeluTanh, kGelu or kRelu");
  using Json = nlohmann::json;
  const Json json{{"architectures", {"GPT2LMHeadModel"}},
                  {"model_type", "gpt2"},
                  {"n_layer", options.layers},
                  {"n_head", options.heads},
                  {"n_embd", options.width},
                  {"n_inner", options.hidden_width == 4 * options.width ? Json() : Json(options.hidden_width)},
                  {"n_positions", options.context},
                  {"vocab_size", options.vocabulary},
                  {"activation_function", activation->second},
                  {"layer_norm_epsilon", options.norm_epsilon},
                  {"initializer_range", options.init_deviation},
                  {"embd_pdrop", options.embedding_dropout},
                  {"attn_pdrop", options.attention_dropout},
                  {"resid_pdrop", options.residual_dropout},
                  {"tie_word_embeddings", options.tied_head},
                  {"bos_token_id", nullptr},
                  {"eos_token_id", nullptr}};
  return json.dump(2) + "\n";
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
  options.heads = config.count({"num_attention_heads", "n_head"}, options.heads);
  options.width = config.count({"hidden_size", "n_embd"}, options.width);
  options.hidden_width = config.count({"n_inner"}, 4 * options.width);
  options.context = config.count({"max_position_embeddings", "n_positions"}, options.context);
  options.vocabulary = config.count({"vocab_size"}, options.vocabulary);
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

Gpt2Block::Gpt2Block(const Gpt2Options& options) : heads_(options.heads), activation_(options.activation) {
  const nn::LinearOptions from_stream = projection(options.init_deviation);
  // These weights start smaller, so that the residual stream's variance does not grow with depth.
  const nn::LinearOptions to_stream =
      projection(options.init_deviation / std::sqrt(2 * static_cast<float>(options.layers)));

  attention_norm_ = add_module<nn::LayerNorm>("ln_1", options.width, options.norm_epsilon);
  qkv_ = add_module<nn::Linear>("attn.c_attn", options.width, 3 * options.width, from_stream);
  out_ = add_module<nn::Linear>("attn.c_proj", options.width, options.width, to_stream);
  mlp_norm_ = add_module<nn::LayerNorm>("ln_2", options.width, options.norm_epsilon);
  up_ = add_module<nn::Linear>("mlp.c_fc", options.width, options.hidden_width, from_stream);
  down_ = add_module<nn::Linear>("mlp.c_proj", options.hidden_width, options.width, to_stream);
  attention_dropout_ = add_module<nn::Dropout>("attn.attn_dropout", options.attention_dropout);
  residual_dropout_ = add_module<nn::Dropout>("dropout", options.residual_dropout);
}

Variable Gpt2Block::forward(const Variable& input, const nn::Documents& documents, nn::KvCache* cache) const {
  const Variable x = add_to_stream(input, out_, attend(qkv_(attention_norm_(input)), documents, cache));
  return add_to_stream(x, down_, up_(mlp_norm_(x), activation_));
}

Variable Gpt2Block::attend(const Variable& qkv, const nn::Documents& documents, nn::KvCache* cache) const {
  const float dropout = attention_dropout_->probability();
  if (cache == nullptr) return nn::causal_attention(qkv, heads_, dropout, documents);
  const int64_t width = qkv.shape()[-1] / 3;
  const auto part = [&](int64_t index) { return nn::slice(qkv, index * width, width, -1); };
  return nn::attention(part(0), part(1), part(2), {.heads = heads_, .dropout = dropout, .cache = cache});
}

/// Without dropout, the projection adds the residual itself, which saves a kernel.
Variable Gpt2Block::add_to_stream(const Variable& stream, const Handle<nn::Linear>& project, const Variable& x) const {
  return residual_dropout_->probability() == 0 ? project(x, stream) : stream + residual_dropout_(project(x));
}

/// Adds learned position embeddings.
class Gpt2::Positions : public nn::Module {
 public:
  Positions(int64_t count, int64_t width, Init init) : weight_(add_parameter("weight", {count, width}, init)) {}

  Variable forward(const Variable& x, const nn::Documents& documents, int64_t first) const {
    return x + (documents.defined() ? nn::embedding(documents.positions(), weight_)
                                    : nn::slice(weight_, first, x.shape()[1]));
  }

 private:
  nn::Parameter weight_;
};

Gpt2::Gpt2(const Gpt2Options& options) : options_(options) {
  // Reading the config back refuses the options that a file would be refused for.
  files[kConfigFile] = write_config(options);
  read_gpt2_options(Config::parse(files[kConfigFile], "the config for these Gpt2Options"));

  const Init init = Init::normal(options.init_deviation);
  tokens_ = add_module<nn::Embedding>("transformer.wte", options.vocabulary, options.width, init);
  positions_ = add_module<Positions>("transformer.wpe", options.context, options.width, init);
  dropout_ = add_module<nn::Dropout>("transformer.drop", options.embedding_dropout);
  layers_ = add_blocks<Gpt2Block>("transformer.h", options.layers, options);
  norm_ = add_module<nn::LayerNorm>("transformer.ln_f", options.width, options.norm_epsilon);
  add_head(tokens_, options.tied_head, init);
}

Gpt2::Hidden Gpt2::hidden_states(const Variable& tokens, const nn::Documents& documents, Past* past) const {
  if (past != nullptr) past->layers.resize(layers_.size());
  Variable x = dropout_(positions_(tokens_(tokens), documents, past != nullptr ? past->length : 0));
  for (size_t i = 0; i < layers_.size(); ++i) {
    x = layers_[i](x, documents, past != nullptr ? &past->layers[i].attention : nullptr);
  }
  return norm_(x);
}

std::optional<std::string> Gpt2::parameter_name(const std::string& stored) const {
  // Older files hold the causal mask.
  if (stored.ends_with(".attn.bias") || stored.ends_with(".attn.masked_bias")) return {};
  return stored.starts_with("transformer.") || stored.starts_with("lm_head.") ? stored : "transformer." + stored;
}

}  // namespace fsdp::models
