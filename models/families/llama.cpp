// Llama 2 and 3, and SmolLM2.
#include "fsdp/models/family.h"

namespace fsdp::models {

Family llama_family() {
  const auto read = [](const Config& config) {
    if (config.flag("use_sliding_window", false)) config.refuse_other_than("use_sliding_window", "false");
    DecoderOptions options = read_common_options(config);
    options.qkv_bias = options.output_bias = config.flag("attention_bias", false);
    options.mlp_bias = config.flag("mlp_bias", false);
    return options;
  };
  return {.model_type = "llama", .architecture = "LlamaForCausalLM", .read = read};
}

}  // namespace fsdp::models
