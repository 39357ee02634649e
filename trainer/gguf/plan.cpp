// llama.cpp has a fixed graph for each architecture, which reads some settings from the file and assumes the rest.
#include "trainer/gguf/plan.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "fsdp/models/family.h"
#include "runtime/check.h"
#include "trainer/gguf/tensors.h"

namespace fsdp::gguf {
namespace {

using models::LayerType;
using models::RopeOptions;

constexpr int64_t kMostLayers = 512, kMostExperts = 512;

struct Architecture {
  std::string_view model_type, name;
};
constexpr std::array<Architecture, 9> kArchitectures{{{"llama", "llama"},
                                                      {"mistral", "llama"},
                                                      {"smollm3", "smollm3"},
                                                      {"qwen2", "qwen2"},
                                                      {"qwen3", "qwen3"},
                                                      {"qwen3_moe", "qwen3moe"},
                                                      {"qwen3_5_text", "qwen35"},
                                                      {"gemma3_text", "gemma3"},
                                                      {"phi3", "phi3"}}};

class Planner {
 public:
  Planner(std::string_view architecture, const models::Config& config) : config_(config) {
    plan_.architecture = architecture;
  }

  Plan plan_gpt2(const models::Gpt2& model) {
    const models::Gpt2Options options = models::read_gpt2_options(config_);
    insist(options.activation == Activation::kGeluTanh, "an activation_function other than gelu_new");
    set_sizes(options);
    set("attention.layer_norm_epsilon", options.norm_epsilon);
    plan_.tensors = gpt2_tensors(model);
    return std::move(plan_);
  }

  Plan plan_decoder(const models::Decoder& model) {
    const models::DecoderOptions& options = model.options();
    check_blocks(options);
    set_sizes(options);
    set_count("attention.head_count_kv", options.key_value_heads);
    set_count("attention.key_length", options.head_size);
    set_count("attention.value_length", options.head_size);
    set("attention.layer_norm_rms_epsilon", options.norm_epsilon);
    set_windows(options);
    set_rope(options.rope, options.head_size);
    if (is("qwen3moe")) set_experts(options);
    if (is("qwen35")) set_delta_nets(options);

    GraphHabits habits{.rotates_neighbours = is("llama") || is("smollm3"), .has_ffn_norm = !is("qwen35")};
    if (options.attention_scale) {
      // llama.cpp takes a Gemma of 62 layers for the 27B, and knows that one's scale by heart.
      const int64_t assumed = options.layers == 62 ? options.width / options.heads : options.head_size;
      const auto factor = static_cast<float>(*options.attention_scale * std::sqrt(assumed));
      if (std::abs(factor - 1) > 1e-6F) habits.query_factor = factor;
    }
    for (Conversion& tensor : decoder_tensors(model, habits)) plan_.tensors.push_back(std::move(tensor));
    return std::move(plan_);
  }

 private:
  bool is(std::string_view architecture) const { return plan_.architecture == architecture; }

  void insist(bool holds, std::string_view setting, std::string_view remedy = "Export it as a folder instead") const {
    require(holds, "{} has {}, which llama.cpp's {} architecture would not compute as transformers does. {}",
            config_.origin(), setting, plan_.architecture, remedy);
  }

  void set(std::string_view key, Value value) {
    plan_.metadata.emplace_back(fmt::format("{}.{}", plan_.architecture, key), std::move(value));
  }
  void set_count(std::string_view key, int64_t count) { set(key, static_cast<uint32_t>(count)); }
  void set_real(std::string_view key, double number) { set(key, static_cast<float>(number)); }

  template <class Options>
  void set_sizes(const Options& options) {
    insist(options.layers <= kMostLayers, fmt::format("more than {} layers", kMostLayers));
    set_count("block_count", options.layers);
    set_count("context_length", options.context);
    set_count("vocab_size", options.vocabulary);
    set_count("embedding_length", options.width);
    set_count("feed_forward_length", options.hidden_width);
    set_count("attention.head_count", options.heads);
  }

  void check_blocks(const models::DecoderOptions& options) const {
    insist(options.gate == (is("gemma3") ? Gate::kGeluTanh : Gate::kSilu),
           is("gemma3") ? "a hidden_activation other than gelu_pytorch_tanh" : "a hidden_act other than silu");
    insist(is("llama") || !options.output_bias, "attention_bias");
    insist(is("llama") || !options.mlp_bias, "mlp_bias");
    insist(!(is("qwen2") || is("phi3")) || options.heads * options.head_size == options.width,
           "a head_dim other than hidden_size / num_attention_heads");
    for (int64_t i = 0; i < options.layers; ++i) {
      insist(options.layer(i).rope == (!is("smollm3") || i % 4 != 3), "no_rope_layers other than every fourth");
      insist(options.layer(i).sparse == is("qwen3moe"),
             "layers without experts, by mlp_only_layers or decoder_sparse_step");
    }
  }

  /// Returns the n for which just every n-th layer has full attention, which is all that llama.cpp can be told.
  int64_t full_attention_period(const models::DecoderOptions& options) const {
    const auto is_full = [&](int64_t i) { return options.layer(i).type == LayerType::kFullAttention; };
    int64_t period = 1;
    while (period <= options.layers && !is_full(period - 1)) ++period;
    for (int64_t i = 0; i < options.layers; ++i) {
      insist(is_full(i) == ((i + 1) % period == 0), "layer_types whose full attention is not every n-th layer");
    }
    return period;
  }

  void set_windows(const models::DecoderOptions& options) {
    if (std::ranges::count(options.by_layer, LayerType::kSlidingAttention, &models::LayerOptions::type) == 0) return;
    if (!is("gemma3")) {
      insist(options.window >= options.context, fmt::format("a sliding_window of {}", options.window),
             fmt::format("A window hides nothing from a context that is no longer. To accept that limit, set "
                         "max_position_embeddings to {} in the config.json of a folder with the model, and export that",
                         options.window));
      return;
    }
    const RopeOptions& rope = options.sliding_rope ? *options.sliding_rope : options.rope;
    insist(rope.factor == 1 && std::holds_alternative<RopeOptions::Linear>(rope.scaling),
           "a scaled RoPE in its sliding layers");
    set_count("attention.sliding_window", options.window);
    set_count("attention.sliding_window_pattern", full_attention_period(options));
    set_real("rope.freq_base_swa", rope.theta);
  }

  void add_rope_factors(std::string name, std::span<const double> factors) {
    plan_.tensors.push_back(
        {.name = std::move(name), .shape = {std::ssize(factors)}, .constants = {factors.begin(), factors.end()}});
  }

  void set_rope(const RopeOptions& rope, int64_t head_size) {
    set_count("rope.dimension_count", rope.rotated(head_size));
    set_real("rope.freq_base", rope.theta);
    double amplitude = rope.amplitude;
    const auto* yarn = std::get_if<RopeOptions::Yarn>(&rope.scaling);
    if (std::holds_alternative<RopeOptions::Linear>(rope.scaling)) {
      if (rope.factor == 1) return;
      set("rope.scaling.type", std::string("linear"));
      set_real("rope.scaling.factor", rope.factor);
    } else if (yarn != nullptr && yarn->beta_fast == 32 && yarn->beta_slow == 1 && yarn->truncate) {
      set("rope.scaling.type", std::string("yarn"));
      set_real("rope.scaling.factor", rope.factor);
      set_count("rope.scaling.original_context_length", std::llround(yarn->original_context));
      amplitude /= 1 + 0.1 * std::log(std::max(rope.factor, 1.0));  // llama.cpp applies YaRN's usual one itself.
    } else if (const auto* long_rope = std::get_if<RopeOptions::LongRope>(&rope.scaling)) {
      set_long_rope(*long_rope);
    } else {
      // This one architecture can divide each pair's frequency by any factor.
      insist(is("llama"),
             yarn != nullptr ? "YaRN with its own beta_fast, beta_slow or truncate" : "the rope_type llama3");
      std::vector<double> factors = models::rope_frequencies({.theta = rope.theta}, head_size);
      std::ranges::transform(factors, models::rope_frequencies(rope, head_size), factors.begin(), std::divides());
      add_rope_factors("rope_freqs.weight", factors);
    }
    if (std::abs(amplitude - 1) < 1e-7) return;
    insist(!is("gemma3"), "an attention_factor or mscale for RoPE");  // It would reach the sliding layers too.
    set_real("rope.scaling.attn_factor", amplitude);
  }

  void set_long_rope(const RopeOptions::LongRope& rope) {
    insist(is("llama") || is("phi3"), "the rope_type longrope");
    set("rope.scaling.type", std::string("longrope"));
    set_count("rope.scaling.original_context_length", rope.original_context);
    add_rope_factors("rope_factors_long.weight", rope.long_factors);
    add_rope_factors("rope_factors_short.weight", rope.short_factors);
    plan_.warnings.push_back(fmt::format(
        "llama.cpp chooses LongRoPE's factors by --ctx-size, and transformers by the text's length. For texts of up to "
        "{0} tokens, run it with --ctx-size {0}",
        rope.original_context));
  }

  void set_experts(const models::DecoderOptions& options) {
    insist(options.experts.normalize, "norm_topk_prob false");
    insist(options.experts.experts <= kMostExperts, fmt::format("more than {} experts", kMostExperts));
    set_count("expert_count", options.experts.experts);
    set_count("expert_used_count", options.experts.per_token);
    set_count("expert_feed_forward_length", options.experts.hidden_width);
  }

  void set_delta_nets(const models::DecoderOptions& options) {
    const nn::GatedDeltaNetOptions& net = options.delta_net;
    insist(net.key_head_size == net.value_head_size, "a linear_key_head_dim other than its linear_value_head_dim");
    set_count("full_attention_interval", full_attention_period(options));
    set_count("ssm.conv_kernel", net.convolution_size);
    set_count("ssm.state_size", net.key_head_size);
    set_count("ssm.group_count", net.key_heads);
    set_count("ssm.time_step_rank", net.value_heads);
    set_count("ssm.inner_size", net.value_heads * net.value_head_size);
    // The pairs take turns among an image's three axes, on each of which a token of text has its position.
    const auto pairs = static_cast<int32_t>(options.rope.rotated(options.head_size) / 2);
    set("rope.dimension_sections", std::vector<int32_t>{(pairs + 2) / 3, (pairs + 1) / 3, pairs / 3, 0});
  }

  const models::Config& config_;
  Plan plan_;
};

}  // namespace

Plan plan_model(const models::LanguageModel& model, const models::Config& config) {
  if (const auto* gpt2 = dynamic_cast<const models::Gpt2*>(&model)) return Planner("gpt2", config).plan_gpt2(*gpt2);
  const auto* decoder = dynamic_cast<const models::Decoder*>(&model);
  const models::Family* family = models::find_family(config);
  const auto* found =
      std::ranges::find(kArchitectures, family != nullptr ? family->model_type : "", &Architecture::model_type);
  require(decoder != nullptr && found != kArchitectures.end(),
          "{} has the model_type {}, which has no GGUF architecture here. Export it as a folder instead",
          config.origin(), config.text("model_type", ""));
  return Planner(found->name, config).plan_decoder(*decoder);
}

}  // namespace fsdp::gguf
