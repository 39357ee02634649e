#include "fsdp/models/model.h"

#include <nlohmann/json.hpp>

#include "fsdp/models/gpt2.h"
#include "fsdp/models/llama.h"
#include "models/check.h"

namespace fsdp::models {
namespace {

nn::Handle<LanguageModel> make_architecture(const Config& config, std::optional<float> dropout) {
  const std::string type = config.text("model_type", "");
  if (type == "gpt2") {
    Gpt2Options options = read_gpt2_options(config);
    if (dropout) options.embedding_dropout = options.attention_dropout = options.residual_dropout = *dropout;
    return nn::make<Gpt2>(options);
  }
  if (type == "llama" || type == "qwen2") {
    LlamaOptions options = type == "llama" ? read_llama_options(config) : read_qwen2_options(config);
    if (dropout) options.attention_dropout = *dropout;
    return nn::make<Llama>(options);
  }
  config.refuse("model_type", "a supported architecture: gpt2, llama or qwen2. ResNets must be timm's");
}

}  // namespace

void Stack::shard(nn::JobContext& context, const nn::ShardOptions& options) {
  nn::ShardOptions last = options;
  if (keeps_last_block_) last.reshard_after_forward = false;
  for (nn::Module* block : blocks_) nn::fully_shard(*block, context, block == blocks_.back() ? last : options);
  for (nn::Module* module : other_units_) nn::fully_shard(*module, context, options);
  nn::fully_shard(*this, context, options);
}

nn::Handle<nn::Linear> LanguageModel::add_head(const nn::Handle<nn::Embedding>& embedding, bool tied, Init init) {
  if (tied) return add_module<nn::Linear>("lm_head", embedding->weight);
  const Shape& shape = embedding->weight.shape();
  auto head = add_module<nn::Linear>("lm_head", shape[1], shape[0], nn::LinearOptions{.bias = false, .init = init});
  make_own_unit(embedding);
  make_own_unit(head);
  return head;
}

void LanguageModel::check_tokens(const nn::Variable& tokens) const {
  const Shape& shape = tokens.shape();
  require(shape.dims() == 2 && shape[1] <= context(),
          "the model takes tokens as [batch, length], with a length of at most {}, not {}", context(),
          to_string(shape));
}

nn::Handle<LanguageModel> make_language_model(const Config& config, std::optional<float> dropout) {
  if (config.has("quantization_config")) {
    config.refuse("quantization_config", "absent. Use the model that this one was quantised from");
  }
  if (!config.flag("is_causal", true)) config.refuse_other_than("is_causal", "true");
  nn::Handle<LanguageModel> model = make_architecture(config, dropout);

  // An export keeps every key of the given config. That may name no class, or one without a head.
  std::string& exported = model->files.at(kConfigFile);
  auto json = nlohmann::json::parse(config.json());
  json["architectures"] = nlohmann::json::parse(exported).at("architectures");
  json["dtype"] = json["torch_dtype"] = "float32";
  exported = json.dump(2) + "\n";
  return model;
}

}  // namespace fsdp::models
