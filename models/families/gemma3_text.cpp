// Gemma 3: GeGLU, four norms to a layer whose scales are 1 + weight, QK-norm, and five sliding layers to each full one.
// The two kinds of layer have a RoPE each.
#include <cmath>

#include "fsdp/models/family.h"

namespace fsdp::models {
namespace {

/// transformers 5 keeps them in rope_parameters by layer type. Before that, rope_scaling was for the full layers alone.
std::pair<RopeOptions, RopeOptions> read_both_ropes(const Config& config) {
  const Config both = config.section("rope_parameters");
  for (const char* key : {"rope_type", "rope_theta"}) {
    if (both.has(key)) both.refuse(key, "inside full_attention or sliding_attention");
  }
  const Config scaling = config.section("rope_scaling"), parameters = both.section("full_attention");
  const Config full = scaling.empty() ? parameters : scaling.with_defaults(parameters.json());
  return {read_rope_options(config, full, config.positive("rope_theta", 1e6)),
          read_rope_options(config, both.section("sliding_attention"), config.positive("rope_local_base_freq", 1e4))};
}

}  // namespace

Family gemma3_text_family() {
  const auto read = [](const Config& config) {
    const auto [full_rope, sliding_rope] = read_both_ropes(config);
    DecoderOptions options = read_common_options(config, full_rope);
    options.sliding_rope = sliding_rope;
    options.qkv_bias = options.output_bias = config.flag("attention_bias", false);
    options.gate = read_gate(config, "hidden_activation");
    options.embedding_scale = static_cast<float>(std::sqrt(options.width));
    options.attention_scale = static_cast<float>(1 / std::sqrt(config.positive("query_pre_attn_scalar")));
    options.norm_offset = 1;
    options.sandwich_norms = options.qk_norm = true;
    const int64_t period = config.count({"sliding_window_pattern"}, 6);
    read_layer_types(config, options, LayerType::kSlidingAttention, [&](int64_t i) { return (i + 1) % period != 0; });
    options.other_parts = {"vision_tower", "multi_modal_projector"};
    return options;
  };
  return {
      .model_type = "gemma3_text",
      .architecture = "Gemma3ForCausalLM",
      .defaults = R"({"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
                          "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "pad_token_id": 0,
                          "hidden_activation": "gelu_pytorch_tanh", "max_position_embeddings": 131072,
                          "tie_word_embeddings": true, "query_pre_attn_scalar": 256, "sliding_window": 4096})",
      .read = read,
      .multimodal = {{"gemma3", "Gemma3ForConditionalGeneration", "language_model.model.", "language_model.lm_head"}}};
}

}  // namespace fsdp::models
