// Chooses a language model's architecture by its config.
#include <nlohmann/json.hpp>

#include <algorithm>

#include "fsdp/core/format.h"
#include "fsdp/models/gpt2.h"
#include "generated/families.h"

namespace fsdp::models {
namespace {

/// An export keeps every key of the given config. That may name no class, or one without a head.
std::string exported_config(const Config& config, std::string_view architecture) {
  auto json = nlohmann::json::parse(config.json());
  json["architectures"] = {architecture};
  json["dtype"] = json["torch_dtype"] = "float32";
  return json.dump(2) + "\n";
}

nn::Handle<LanguageModel> make_gpt2(const Config& config, std::optional<float> dropout) {
  if (!config.flag("is_causal", true)) config.refuse_other_than("is_causal", "true");
  Gpt2Options options = read_gpt2_options(config);
  if (dropout) options.embedding_dropout = options.attention_dropout = options.residual_dropout = *dropout;
  const auto model = nn::make<Gpt2>(options);
  model->files[kConfigFile] = exported_config(config, "GPT2LMHeadModel");
  return model;
}

}  // namespace

std::span<const Family> families() {
  static const std::vector<Family> all = [] {
    std::vector<Family> described(kFamilyDescriptions.size());
    std::ranges::transform(kFamilyDescriptions, described.begin(), [](auto* describe) { return describe(); });
    return described;
  }();
  return all;
}

const Family* find_family(const Config& config) {
  const std::span all = families();
  const auto found = std::ranges::find_if(all, [&](const Family& family) {
    return config.text("model_type", "") == family.model_type || family.wrapper_of(config) != nullptr;
  });
  return found == all.end() ? nullptr : &*found;
}

Config text_config(const Config& config) {
  const Family* family = find_family(config);
  return family != nullptr ? family->text_config(config) : config;
}

nn::Handle<Decoder> make_decoder(const Config& config, const Family& family, std::optional<float> dropout) {
  DecoderOptions options = read_decoder_options(config, family);
  if (dropout) options.attention_dropout = *dropout;
  if (dropout && options.residual_dropout) options.residual_dropout = dropout;
  const auto model = nn::make<Decoder>(std::move(options));
  const Family::Multimodal* wrapper = family.wrapper_of(config);
  model->files[kConfigFile] = exported_config(config, wrapper != nullptr ? wrapper->architecture : family.architecture);
  return model;
}

nn::Handle<LanguageModel> make_language_model(const Config& config, std::optional<float> dropout) {
  if (config.has("quantization_config")) {
    config.refuse("quantization_config", "absent. Use the model that this one was quantised from");
  }
  if (config.text("model_type", "") == "gpt2") return make_gpt2(config, dropout);
  if (const Family* family = find_family(config)) return make_decoder(config, *family, dropout);
  std::vector<std::string_view> known{"gpt2"};
  for (const Family& family : families()) {
    known.push_back(family.model_type);
    if (family.multimodal) known.push_back(family.multimodal->model_type);
  }
  config.refuse("model_type", "a supported architecture: " + format_list(known) + ". ResNets must be timm's");
}

}  // namespace fsdp::models
