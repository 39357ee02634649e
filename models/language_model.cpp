#include "models/language_model.h"

#include "models/gpt2.h"
#include "models/llama.h"

namespace fsdp::models {

nn::Handle<LanguageModel> make_language_model(const Config& config, std::optional<float> dropout) {
  if (config.has("quantization_config")) {
    config.refuse("quantization_config", "absent. Use the model that this one was quantised from");
  }
  if (!config.flag("is_causal", true)) config.refuse_other_than("is_causal", "true");
  const std::string type = config.text("model_type", "");
  if (type == "gpt2") {
    Gpt2Options options = read_gpt2_options(config);
    if (dropout) options.embedding_dropout = options.attention_dropout = options.residual_dropout = *dropout;
    return make_gpt2(options);
  }
  if (type == "llama" || type == "qwen2") {
    LlamaOptions options = type == "llama" ? read_llama_options(config) : read_qwen2_options(config);
    if (dropout) options.attention_dropout = *dropout;
    return make_llama(options);
  }
  config.refuse("model_type", "a supported architecture: gpt2, llama or qwen2. ResNets must be timm's");
}

}  // namespace fsdp::models
