// Qwen3-MoE: Qwen3 with a mixture of experts in place of its MLPs.
#include <algorithm>

#include "fsdp/models/family.h"

namespace fsdp::models {

Family qwen3_moe_family() {
  const auto read = [](const Config& config) {
    DecoderOptions options = read_common_options(config);
    options.qkv_bias = options.output_bias = config.flag("attention_bias", false);
    options.qk_norm = true;
    if (config.flag("use_sliding_window", false)) read_sliding_window(config, options);

    options.experts = {.width = options.width,
                       .hidden_width = config.count({"moe_intermediate_size"}, 768),
                       .experts = config.count({"num_experts", "num_local_experts"}, 128),
                       .per_token = config.count({"num_experts_per_tok"}, 8),
                       .normalize = config.flag("norm_topk_prob", false),
                       .gate = options.gate,
                       .init = Init::normal(options.init_deviation)};
    if (options.experts.per_token > options.experts.experts)
      config.refuse("num_experts_per_tok", "at most num_experts");
    if (config.flag("output_router_logits", false)) {
      options.balancing_weight = config.number("router_aux_loss_coef", 0.001F, 100);
    }
    const std::vector<double> dense = config.numbers("mlp_only_layers");
    const int64_t period = config.count({"decoder_sparse_step"}, 1);
    for (int64_t i = 0; i < options.layers; ++i) {
      options.by_layer[i].sparse = (i + 1) % period == 0 && std::ranges::count(dense, static_cast<double>(i)) == 0;
    }
    return options;
  };
  return {.model_type = "qwen3_moe",
          .architecture = "Qwen3MoeForCausalLM",
          .defaults = R"({"vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24,
                          "num_key_value_heads": 4, "max_position_embeddings": 32768, "sliding_window": 4096})",
          .read = read};
}

}  // namespace fsdp::models
