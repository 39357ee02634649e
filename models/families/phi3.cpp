// Phi-3, Phi-3.5 and Phi-4: Llama with fused projections, partial RoPE and LongRoPE.
#include "fsdp/models/family.h"

namespace fsdp::models {

Family phi3_family() {
  const auto read = [](const Config& config) {
    if (config.number("embd_pdrop", 0, 1) != 0) config.refuse("embd_pdrop", "0, since transformers ignores it");
    DecoderOptions options =
        read_common_options(config, read_rope_options(config, {.partial = true, .long_rope_only = true}));
    options.fused_projections = true;
    options.residual_dropout = config.number("resid_pdrop", 0, 1);
    read_sliding_window(config, options);
    return options;
  };
  return {.model_type = "phi3",
          .architecture = "Phi3ForCausalLM",
          .defaults = R"({"vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192, "rms_norm_eps": 1e-5,
                          "max_position_embeddings": 4096, "original_max_position_embeddings": 4096,
                          "pad_token_id": 32000})",
          .read = read};
}

}  // namespace fsdp::models
