// SmolLM3: Llama with every fourth layer left without RoPE (NoPE).
#include "fsdp/models/family.h"

namespace fsdp::models {

Family smollm3_family() {
  const auto read = [](const Config& config) {
    DecoderOptions options = read_common_options(config);
    options.qkv_bias = options.output_bias = config.flag("attention_bias", false);
    options.mlp_bias = config.flag("mlp_bias", false);

    // Despite its name, no_rope_layers has a 1 for each layer that has RoPE.
    const std::vector<double> has_rope = config.numbers("no_rope_layers");
    if (!has_rope.empty() && std::ssize(has_rope) < options.layers) {
      config.refuse("no_rope_layers", "a list with 0 or 1 for each layer");
    }
    const int64_t period = config.count({"no_rope_layer_interval"}, 4);
    for (int64_t i = 0; i < options.layers; ++i) {
      options.by_layer[i].rope = has_rope.empty() ? (i + 1) % period != 0 : has_rope[i] != 0;
    }
    const bool slides = config.flag("use_sliding_window", false) && config.has("sliding_window");
    read_layer_types(config, options, LayerType::kSlidingAttention,
                     [&](int64_t i) { return slides && !options.by_layer[i].rope; });
    return options;
  };
  return {.model_type = "smollm3",
          .architecture = "SmolLM3ForCausalLM",
          .defaults = R"({"vocab_size": 128256, "hidden_size": 2048, "num_hidden_layers": 36, "rope_theta": 2000000,
                          "num_attention_heads": 16, "num_key_value_heads": 4, "max_position_embeddings": 32768,
                          "pad_token_id": 128004, "tie_word_embeddings": true})",
          .read = read};
}

}  // namespace fsdp::models
