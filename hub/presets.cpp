#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>

#include "fsdp/models.h"
#include "io/json.h"
#include "runtime/arithmetic.h"

namespace fsdp::models {
namespace {

struct Sizes {
  int layers, heads, width, context, vocabulary;
};

Json gpt2(const Sizes& sizes) {
  return {{"model_type", "gpt2"},
          {"n_layer", sizes.layers},
          {"n_head", sizes.heads},
          {"n_embd", sizes.width},
          {"n_positions", sizes.context},
          {"embd_pdrop", 0.0},
          {"attn_pdrop", 0.0},
          {"resid_pdrop", 0.0},
          {"layer_norm_epsilon", 1e-5},
          {"activation_function", "gelu_new"}};
}

/// The three matrices of its MLP hold about as much as GPT-2's two.
Json llama(const Sizes& sizes) {
  return {{"model_type", "llama"},
          {"num_hidden_layers", sizes.layers},
          {"num_attention_heads", sizes.heads},
          {"num_key_value_heads", sizes.heads / 2},
          {"hidden_size", sizes.width},
          {"intermediate_size", round_up(sizes.width * 8 / 3, 32)},
          {"max_position_embeddings", sizes.context},
          {"rms_norm_eps", 1e-5},
          {"rope_theta", 10000.0},
          {"hidden_act", "silu"}};
}

/// Gives the rest of Qwen2.5-1.5B's shape.
Json qwen2(const Sizes& sizes) {
  Json json = llama(sizes);
  json.update({{"model_type", "qwen2"},
               {"num_key_value_heads", 2},
               {"intermediate_size", 8960},
               {"rms_norm_eps", 1e-6},
               {"rope_theta", 1e6}});
  return json;
}

struct Preset {
  std::string_view name;
  Json (*family)(const Sizes&);
  Sizes sizes;
};

constexpr std::array<Preset, 7> kPresets{{{"gpt-nano", gpt2, {4, 4, 128, 64, 256}},
                                          {"gpt-mini", gpt2, {6, 6, 384, 256, 256}},
                                          {"gpt2", gpt2, {12, 12, 768, 1024, 50257}},
                                          {"gpt2-gpu", gpt2, {12, 12, 768, 1024, 50304}},
                                          {"gpt2-xl-gpu", gpt2, {48, 25, 1600, 1024, 50304}},
                                          {"llama-nano", llama, {4, 4, 128, 64, 256}},
                                          {"qwen-gpu", qwen2, {28, 12, 1536, 32768, 151936}}}};

}  // namespace

std::vector<std::string_view> preset_names() {
  std::vector<std::string_view> names(kPresets.size());
  std::ranges::transform(kPresets, names.begin(), &Preset::name);
  std::ranges::copy(resnet_names(), std::back_inserter(names));
  return names;
}

std::optional<Config> find_preset(std::string_view name) {
  if (find_resnet(name)) return Config::parse(Json{{"architecture", name}}.dump(), std::string(name));
  const auto* preset = std::ranges::find(kPresets, name, &Preset::name);
  if (preset == kPresets.end()) return {};
  Json json = preset->family(preset->sizes);
  json.update({{"vocab_size", preset->sizes.vocabulary},
               {"bos_token_id", nullptr},
               {"eos_token_id", nullptr},
               {"tie_word_embeddings", true},
               {"initializer_range", 0.02}});
  return Config::parse(json.dump(), std::string(name));
}

std::optional<std::string_view> trained_namesake(std::string_view preset) {
  if (preset == "gpt2") return "openai-community/gpt2";
  if (preset == "resnet18") return "timm/resnet18.a1_in1k";
  if (preset == "resnet50") return "timm/resnet50.a1_in1k";
  return {};
}

}  // namespace fsdp::models
