// Qwen3: Llama with a norm on each head of the queries and the keys.
#include "fsdp/models/family.h"

namespace fsdp::models {

Family qwen3_family() {
  const auto read = [](const Config& config) {
    DecoderOptions options = read_common_options(config);
    options.qkv_bias = options.output_bias = config.flag("attention_bias", false);
    options.qk_norm = true;
    read_qwen_windows(config, options);
    return options;
  };
  return {.model_type = "qwen3",
          .architecture = "Qwen3ForCausalLM",
          .defaults = R"({"vocab_size": 151936, "intermediate_size": 22016, "max_position_embeddings": 32768,
                          "num_key_value_heads": 32, "head_dim": 128, "sliding_window": 4096})",
          .read = read};
}

}  // namespace fsdp::models
