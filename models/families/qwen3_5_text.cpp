// Qwen3.5: three gated DeltaNets to each layer of attention, which has QK-norm, partial RoPE and a gate on its result.
// The scales of its norms are 1 + weight.
#include "fsdp/models/family.h"

namespace fsdp::models {

Family qwen3_5_text_family() {
  const auto read = [](const Config& config) {
    if (!config.flag("attn_output_gate", true)) config.refuse_other_than("attn_output_gate", "true");
    DecoderOptions options = read_common_options(config, read_rope_options(config, {.partial = true}));
    if (options.gate != Gate::kSilu) config.refuse_other_than("hidden_act", "silu");
    options.qkv_bias = options.output_bias = config.flag("attention_bias", false);
    options.norm_offset = 1;
    options.qk_norm = options.gated_attention = true;

    options.delta_net = {.width = options.width,
                         .key_heads = config.count({"linear_num_key_heads"}, 16),
                         .value_heads = config.count({"linear_num_value_heads"}, 32),
                         .key_head_size = config.count({"linear_key_head_dim"}, 128),
                         .value_head_size = config.count({"linear_value_head_dim"}, 128),
                         .convolution_size = config.count({"linear_conv_kernel_dim"}, 4),
                         .norm_epsilon = options.norm_epsilon,
                         .init = Init::normal(options.init_deviation)};
    if (options.delta_net.value_heads % options.delta_net.key_heads != 0) {
      config.refuse("linear_num_value_heads", "a multiple of linear_num_key_heads");
    }
    const int64_t period = config.count({"full_attention_interval"}, 4);
    read_layer_types(config, options, LayerType::kLinearAttention, [&](int64_t i) { return (i + 1) % period != 0; });
    options.other_parts = {"visual", "mtp"};  // The second predicts further tokens, for speculative decoding.
    return options;
  };
  return {.model_type = "qwen3_5_text",
          .architecture = "Qwen3_5ForCausalLM",
          .defaults = R"({"vocab_size": 248320, "intermediate_size": 12288, "max_position_embeddings": 32768,
                          "num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256,
                          "partial_rotary_factor": 0.25})",
          .read = read,
          .multimodal = {{"qwen3_5", "Qwen3_5ForConditionalGeneration", "model.language_model.", "lm_head"}}};
}

}  // namespace fsdp::models
