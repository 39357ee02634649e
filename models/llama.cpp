#include "fsdp/models/llama.h"

#include <nlohmann/json.hpp>

#include <cmath>

#include "models/check.h"

namespace fsdp::models {
namespace {

using nn::Variable;

void read_heads(const Config& config, LlamaOptions& options) {
  constexpr int64_t kMaxHeadSize = 4096;
  options.heads = config.count({"num_attention_heads"}, options.heads);
  options.key_value_heads = config.count({"num_key_value_heads"}, options.heads);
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

/// Reads the settings that the families share. `options` holds the family's defaults.
LlamaOptions read_options(const Config& config, LlamaOptions options) {
  const std::string activation = config.text("hidden_act", "silu");
  if (activation != "silu" && activation != "swish") config.refuse_other_than("hidden_act", "silu");
  if (config.count({"pretraining_tp"}, 1) != 1) config.refuse_other_than("pretraining_tp", "1");
  if (config.flag("use_sliding_window", false)) config.refuse_other_than("use_sliding_window", "false");
  for (const std::string& type : config.texts("layer_types")) {
    if (type != "full_attention") config.refuse_other_than("layer_types", "full_attention throughout");
  }

  options.layers = config.count({"num_hidden_layers"}, options.layers, kMaxLayers);
  options.width = config.count({"hidden_size"}, options.width);
  options.hidden_width = config.count({"intermediate_size"}, options.hidden_width);
  options.context = config.count({"max_position_embeddings"}, options.context);
  options.vocabulary = config.count({"vocab_size"}, options.vocabulary);
  read_heads(config, options);
  options.rope = read_rope_options(config, options.context);
  options.norm_epsilon = config.number("rms_norm_eps", options.norm_epsilon, 1);
  options.init_deviation = config.number("initializer_range", options.init_deviation, 100);
  options.attention_dropout = config.number("attention_dropout", 0, 1);
  options.tied_head = config.flag("tie_word_embeddings", false);
  options.padding_token = config.index("pad_token_id", static_cast<int32_t>(options.vocabulary));
  return options;
}

nlohmann::json write_rope_scaling(const RopeOptions& rope) {
  if (rope.llama3) {
    return {{"rope_type", "llama3"},
            {"factor", rope.factor},
            {"original_max_position_embeddings", std::llround(rope.llama3->original_context)},
            {"low_freq_factor", rope.llama3->low_frequency_factor},
            {"high_freq_factor", rope.llama3->high_frequency_factor}};
  }
  if (rope.factor != 1) return {{"rope_type", "linear"}, {"factor", rope.factor}};
  return nullptr;
}

/// Returns the text of a config.json from which transformers builds the same model.
std::string write_config(const LlamaOptions& options) {
  const bool qwen2 = options.qkv_bias && !options.output_bias && !options.mlp_bias;
  require(qwen2 || options.qkv_bias == options.output_bias,
          "neither Llama nor Qwen2 has these biases. Make qkv_bias and output_bias equal, or set qkv_bias alone");
  nlohmann::json json{{"architectures", {qwen2 ? "Qwen2ForCausalLM" : "LlamaForCausalLM"}},
                      {"model_type", qwen2 ? "qwen2" : "llama"},
                      {"num_hidden_layers", options.layers},
                      {"num_attention_heads", options.heads},
                      {"num_key_value_heads", options.key_value_heads},
                      {"hidden_size", options.width},
                      {"head_dim", options.head_size},
                      {"intermediate_size", options.hidden_width},
                      {"max_position_embeddings", options.context},
                      {"vocab_size", options.vocabulary},
                      {"hidden_act", "silu"},
                      {"rope_theta", options.rope.theta},
                      {"rope_scaling", write_rope_scaling(options.rope)},
                      {"rms_norm_eps", options.norm_epsilon},
                      {"initializer_range", options.init_deviation},
                      {"attention_dropout", options.attention_dropout},
                      {"tie_word_embeddings", options.tied_head},
                      {"bos_token_id", nullptr},
                      {"eos_token_id", nullptr}};
  if (!qwen2) json.update({{"attention_bias", options.qkv_bias}, {"mlp_bias", options.mlp_bias}});
  if (options.padding_token) json["pad_token_id"] = *options.padding_token;
  return json.dump(2) + "\n";
}

/// Returns the options, unless a file would be refused for their config.
LlamaOptions checked(const LlamaOptions& options) {
  read_options(Config::parse(write_config(options), "the config for these LlamaOptions"), {});
  return options;
}

}  // namespace

LlamaOptions read_llama_options(const Config& config) {
  const bool attention_bias = config.flag("attention_bias", false);
  return read_options(
      config, {.qkv_bias = attention_bias, .output_bias = attention_bias, .mlp_bias = config.flag("mlp_bias", false)});
}

LlamaOptions read_qwen2_options(const Config& config) {
  return read_options(config, {.hidden_width = 22016, .context = 32768, .vocabulary = 151936, .qkv_bias = true});
}

LlamaBlock::LlamaBlock(const LlamaOptions& options) : heads_(options.heads) {
  const auto add_linear = [&](const char* name, int64_t inputs, int64_t outputs, bool bias) {
    return add_module<nn::Linear>(name, inputs, outputs,
                                  nn::LinearOptions{.bias = bias, .init = Init::normal(options.init_deviation)});
  };
  const int64_t query_width = options.heads * options.head_size;
  const int64_t key_value_width = options.key_value_heads * options.head_size;

  attention_norm_ = add_module<nn::RmsNorm>("input_layernorm", options.width, options.norm_epsilon);
  query_ = add_linear("self_attn.q_proj", options.width, query_width, options.qkv_bias);
  key_ = add_linear("self_attn.k_proj", options.width, key_value_width, options.qkv_bias);
  value_ = add_linear("self_attn.v_proj", options.width, key_value_width, options.qkv_bias);
  out_ = add_linear("self_attn.o_proj", query_width, options.width, options.output_bias);
  dropout_ = add_module<nn::Dropout>("self_attn.dropout", options.attention_dropout);
  mlp_norm_ = add_module<nn::RmsNorm>("post_attention_layernorm", options.width, options.norm_epsilon);
  gate_ = add_linear("mlp.gate_proj", options.width, options.hidden_width, options.mlp_bias);
  up_ = add_linear("mlp.up_proj", options.width, options.hidden_width, options.mlp_bias);
  down_ = add_linear("mlp.down_proj", options.hidden_width, options.width, options.mlp_bias);
}

Variable LlamaBlock::forward(const Variable& input, const nn::RopeAngles& angles,
                             const nn::Documents& documents) const {
  const Variable x = out_(attend(attention_norm_(input), angles, documents), /*residual=*/input);
  return down_(expand(mlp_norm_(x)), /*residual=*/x);
}

// Each projection is a statement of its own: the order of operations is that of the sums in backward, and compilers
// differ in the order of arguments.

Variable LlamaBlock::attend(const Variable& x, const nn::RopeAngles& angles, const nn::Documents& documents) const {
  const Variable q = nn::rope(query_(x), angles);
  const Variable k = nn::rope(key_(x), angles);
  const Variable v = value_(x);
  return nn::attention(q, k, v, {.heads = heads_, .documents = documents, .dropout = dropout_->probability()});
}

Variable LlamaBlock::expand(const Variable& x) const {
  const Variable gate = gate_(x);
  return nn::swiglu(gate, up_(x));
}

Llama::Llama(const LlamaOptions& options)
    : options_(checked(options)),
      rope_(nn::RopeTable::from_frequencies(options.head_size, rope_frequencies(options.rope, options.head_size))) {
  files[kConfigFile] = write_config(options);
  const Init init = Init::normal(options.init_deviation);
  tokens_ =
      add_module<nn::Embedding>("model.embed_tokens", options.vocabulary, options.width, init, options.padding_token);
  layers_ = add_blocks<LlamaBlock>("model.layers", options.layers, options);
  norm_ = add_module<nn::RmsNorm>("model.norm", options.width, options.norm_epsilon);
  add_head(tokens_, options.tied_head, init);
}

Variable Llama::hidden_states(const Variable& tokens, const nn::Documents& documents) const {
  const nn::RopeAngles angles = rope_.angles(tokens, documents);
  Variable x = tokens_(tokens);
  for (const auto& layer : layers_) x = layer(x, angles, documents);
  return norm_(x);
}

std::optional<std::string> Llama::parameter_name(const std::string& stored) const {
  if (stored.ends_with("rotary_emb.inv_freq")) return {};  // Older files hold it, and it follows from the config.
  return stored.starts_with("model.") || stored.starts_with("lm_head.") ? stored : "model." + stored;
}

}  // namespace fsdp::models
