// Qwen2 and Qwen2.5: Llama with biases on the queries, the keys and the values.
#include "fsdp/models/family.h"

namespace fsdp::models {

Family qwen2_family() {
  const auto read = [](const Config& config) {
    DecoderOptions options = read_common_options(config);
    options.qkv_bias = true;
    read_qwen_windows(config, options);
    return options;
  };
  return {.model_type = "qwen2",
          .architecture = "Qwen2ForCausalLM",
          .defaults = R"({"vocab_size": 151936, "intermediate_size": 22016, "max_position_embeddings": 32768,
                          "sliding_window": 4096})",
          .read = read};
}

}  // namespace fsdp::models
