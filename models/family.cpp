// Reads what the families of decoders have in common.
#include "fsdp/models/family.h"

#include <algorithm>
#include <cmath>

#include "models/check.h"

namespace fsdp::models {
namespace {

constexpr const char* kLayerTypesKey = "layer_types";
constexpr const char* kTiedKey = "tie_word_embeddings";

const char* name_of(LayerType type) {
  switch (type) {
    case LayerType::kSlidingAttention: return "sliding_attention";
    case LayerType::kLinearAttention: return "linear_attention";
    case LayerType::kFullAttention: break;
  }
  return "full_attention";
}

void read_heads(const Config& config, DecoderOptions& options) {
  constexpr int64_t kMaxHeadSize = 4096;
  options.heads = config.count({"num_attention_heads"}, options.heads);
  options.key_value_heads = config.count({"num_key_value_heads"}, options.heads);
  require(config.has("head_dim") || options.width % options.heads == 0,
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

void check_rope(const Config& config, const RopeOptions& rope, int64_t head_size) {
  const int64_t rotated = rope.rotated(head_size);
  require(rotated > 0 && rotated % 2 == 0,
          "{}: partial_rotary_factor leaves RoPE {} of a head's {} elements, which must be even and above 0",
          config.origin(), rotated, head_size);
  const auto* factors = std::get_if<RopeOptions::LongRope>(&rope.scaling);
  require(factors == nullptr ||
              (std::ssize(factors->short_factors) == rotated / 2 && std::ssize(factors->long_factors) == rotated / 2),
          "{}: short_factor and long_factor must each have {} numbers, one for each pair that RoPE rotates",
          config.origin(), rotated / 2);
}

/// These keys change the result in some family of transformers, so none may pass unread.
void refuse_what_is_unread(const Config& config, const DecoderOptions& options) {
  for (const char* key : {"attn_logit_softcapping", "final_logit_softcapping", "quantization_config"}) {
    if (config.has(key)) config.refuse_other_than(key, "null");
  }
  if (!config.section("per_layer_config").empty()) config.refuse_other_than("per_layer_config", "null");
  if (config.flag("use_bidirectional_attention", false))
    config.refuse_other_than("use_bidirectional_attention", "false");
  if (!config.flag("is_causal", true)) config.refuse_other_than("is_causal", "true");
  const std::vector<std::string> types = config.texts(kLayerTypesKey);
  for (int64_t i = 0; i < std::min(std::ssize(types), options.layers); ++i) {
    const char* type = name_of(options.layer(i).type);
    if (types[i] != type) config.refuse(kLayerTypesKey, fmt::format("{} for layer {} of such a model", type, i));
  }
}

}  // namespace

DecoderOptions read_common_options(const Config& config, const RopeOptions& rope) {
  DecoderOptions options{.rope = rope};
  options.layers = config.count({"num_hidden_layers"}, options.layers, kMaxLayers);
  options.by_layer.resize(options.layers);
  options.width = config.count({"hidden_size"}, options.width);
  options.hidden_width = config.count({"intermediate_size"}, options.hidden_width);
  options.context = config.count({"max_position_embeddings"}, options.context);
  // People add YaRN to a config for its longer context, and leave max_position_embeddings as it was.
  if (const auto* yarn = std::get_if<RopeOptions::Yarn>(&rope.scaling)) {
    const double stretched = std::min(yarn->original_context * rope.factor, static_cast<double>(kMaxExtent));
    options.context = std::max<int64_t>(options.context, std::llround(stretched));
  }
  options.vocabulary = config.count({"vocab_size"}, options.vocabulary);
  read_heads(config, options);
  options.norm_epsilon = config.number("rms_norm_eps", options.norm_epsilon, 1);
  options.init_deviation = config.number("initializer_range", options.init_deviation, 100);
  options.attention_dropout = config.number("attention_dropout", 0, 1);
  options.tied_head = config.flag(kTiedKey, false);
  options.padding_token = config.index("pad_token_id", static_cast<int32_t>(options.vocabulary));
  options.gate = read_gate(config, "hidden_act");
  return options;
}

Gate read_gate(const Config& config, const char* key) {
  const std::string name = config.text(key, "silu");
  if (name == "silu" || name == "swish") return Gate::kSilu;
  if (name == "gelu_pytorch_tanh" || name == "gelu_new" || name == "gelu_fast") return Gate::kGeluTanh;
  if (name != "gelu") config.refuse_other_than(key, "silu, gelu or gelu_pytorch_tanh");
  return Gate::kGelu;
}

void read_layer_types(const Config& config, DecoderOptions& options, LayerType other,
                      const std::function<bool(int64_t layer)>& usual) {
  const std::vector<std::string> types = config.texts(kLayerTypesKey);
  if (!types.empty() && std::ssize(types) != options.layers) {
    config.refuse(kLayerTypesKey, fmt::format("a list with a type for each of the {} layers", options.layers));
  }
  for (int64_t i = 0; i < options.layers; ++i) {
    if (types.empty() ? !usual(i) : types[i] != name_of(other)) continue;
    options.by_layer[i].type = other;
    if (other != LayerType::kSlidingAttention) continue;
    options.window = config.count({"sliding_window"}, 0);
    if (options.window == 0) config.refuse("sliding_window", "a number of tokens, since some layers slide");
  }
}

void read_sliding_window(const Config& config, DecoderOptions& options) {
  read_layer_types(config, options, LayerType::kSlidingAttention,
                   [&](int64_t) { return config.has("sliding_window"); });
}

void read_qwen_windows(const Config& config, DecoderOptions& options) {
  if (!config.flag("use_sliding_window", false) || !config.has("sliding_window")) return;
  const int64_t first = config.count_or_zero("max_window_layers", 28);
  read_layer_types(config, options, LayerType::kSlidingAttention, [&](int64_t layer) { return layer >= first; });
}

const Family::Multimodal* Family::wrapper_of(const Config& config) const {
  return multimodal && config.text("model_type", "") == multimodal->model_type ? &*multimodal : nullptr;
}

Config Family::text_config(const Config& config) const {
  return (wrapper_of(config) != nullptr ? config.section("text_config") : config).with_defaults(defaults);
}

DecoderOptions read_decoder_options(const Config& config, const Family& family) {
  const Config text = family.text_config(config);
  if (text.text("model_type", family.model_type) != family.model_type) {
    text.refuse_other_than("model_type", family.model_type);
  }
  DecoderOptions options = family.read(text);
  check_rope(text, options.rope, options.head_size);
  if (options.sliding_rope) check_rope(text, *options.sliding_rope, options.head_size);
  refuse_what_is_unread(text, options);
  if (const Family::Multimodal* wrapper = family.wrapper_of(config)) {
    options.prefix = wrapper->prefix;
    options.head_name = wrapper->head_name;
    options.tied_head = config.flag(kTiedKey, options.tied_head);
  }
  return options;
}

}  // namespace fsdp::models
