// Mistral: Llama with a sliding window, which its later models leave null.
#include "fsdp/models/family.h"

namespace fsdp::models {

Family mistral_family() {
  const auto read = [](const Config& config) {
    DecoderOptions options = read_common_options(config);
    read_sliding_window(config, options);
    options.other_parts = {"vision_tower", "multi_modal_projector"};
    return options;
  };
  return {.model_type = "mistral",
          .architecture = "MistralForCausalLM",
          .defaults = R"({"intermediate_size": 14336, "max_position_embeddings": 131072, "num_key_value_heads": 8,
                          "sliding_window": 4096})",
          .read = read,
          .multimodal = {
              {"mistral3", "Mistral3ForConditionalGeneration", "language_model.model.", "language_model.lm_head"}}};
}

}  // namespace fsdp::models
