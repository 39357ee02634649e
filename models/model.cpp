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

nn::Variable LanguageModel::forward(const nn::Variable& tokens, const nn::Documents& documents) const {
  check_call(tokens, documents);
  return head_(hidden_states(tokens, documents));
}

nn::Variable LanguageModel::forward(const nn::Variable& tokens, const nn::Documents& documents,
                                    const nn::Targets& targets, nn::LossTiming timing) const {
  check_call(tokens, documents);
  return head_(hidden_states(tokens, documents), targets, timing);
}

void LanguageModel::add_head(const nn::Handle<nn::Embedding>& embedding, bool tied, Init init) {
  if (tied) {
    head_ = add_module<nn::Linear>("lm_head", embedding->weight);
    return;
  }
  const Shape& shape = embedding->weight.shape();
  head_ = add_module<nn::Linear>("lm_head", shape[1], shape[0], nn::LinearOptions{.bias = false, .init = init});
  make_own_unit(embedding);
  make_own_unit(head_);
}

void LanguageModel::check_call(const nn::Variable& tokens, const nn::Documents& documents) const {
  require(head_.shared() != nullptr, "the language model has no head. Call add_head in its constructor");
  const Shape& shape = tokens.shape();
  if (!documents.defined()) {
    require(shape.dims() == 2 && shape[1] <= context(),
            "the model takes tokens as [batch, length], with a length of at most {}, not {}", context(),
            to_string(shape));
    return;
  }
  require(shape == documents.ids().shape(),
          "the model has tokens of {}, but documents for {}. Give those of the tokens", to_string(shape),
          to_string(documents.ids().shape()));
  require(documents.longest() <= context(), "the model takes documents of at most {} tokens, not {}", context(),
          documents.longest());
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
