#include "trainer/adaptation.h"

#include <fnmatch.h>

#include <algorithm>

#include "fsdp/core/format.h"
#include "nn/lora.h"
#include "nn/module_access.h"
#include "runtime/check.h"
#include "runtime/hash.h"

namespace fsdp::trainer {
namespace {

using nn::ModuleAccess;

void freeze_matches(const nn::Module& model, const std::string& pattern) {
  const auto matches = [&](const std::string& name) { return fnmatch(pattern.c_str(), name.c_str(), 0) == 0; };
  std::vector<nn::Parameter> parameters = model.parameters();
  bool found = false;
  for (const nn::Parameter& parameter : parameters) {
    if (std::ranges::none_of(parameter.names(), matches)) continue;
    parameter.freeze();
    found = true;
  }
  if (std::ranges::any_of(parameters, &nn::Parameter::trainable)) {  // The example should be of use.
    std::erase_if(parameters, std::not_fn(&nn::Parameter::trainable));
  }
  require(found, "--freeze {} matches no parameter. It must match whole names, such as '{}'; * stands for any text",
          quote(pattern), parameters[parameters.size() / 2].name());
}

/// A model that has adapters goes on with those, so options for new ones may only repeat what they are.
void require_same_adapters(const nn::Module& model, const nn::LoraOptions& given) {
  const nn::LoraOptions& own = nn::adapted_layers(model).front()->adapter()->options;
  require(given.rank == own.rank && (!given.alpha || given.alpha == own.alpha) && given.targets.empty() &&
              (given.dropout == 0 || given.dropout == own.dropout),
          "the model has an adapter already, of rank {} and alpha {}. To train that further, leave out the options of "
          "--lora. For a new one, merge it first with fsdp export",
          own.rank, own.alpha.value());
}

/// Weights that are still on the Hub will be stored in the config's dtype. So is a random base, whose values do not
/// matter, and whose size should be the real one's.
void assume_format(const nn::Module& model, const Task::MissingWeights& missing, bool quantizes) {
  if (missing.random && !has_adapters(model)) return;
  const DType dtype = missing.dtype.value_or(missing.random && quantizes ? DType::kBFloat16 : DType::kFloat32);
  for (const nn::Parameter& parameter : nn::base_parameters(model))
    ModuleAccess::storage(parameter).exact = format_of(dtype);
}

}  // namespace

void adapt_model(const Task& task, const TrainOptions& options) {
  nn::Module& model = task.model();
  require(!model.parameters().empty(), "the model has no parameters. Declare them with add_parameter or add_module");
  if (options.lora) {
    require(!task.objective.score || options.lora->dropout == 0,
            "DPO trains without dropout. Leave out --lora-dropout");
    has_adapters(model) ? require_same_adapters(model, *options.lora) : nn::add_lora(model, *options.lora);
  }
  for (const std::string& pattern : options.freeze) freeze_matches(model, pattern);
  require(std::ranges::any_of(model.parameters(), &nn::Parameter::trainable),
          "--freeze leaves nothing to train. Give a narrower pattern");
  if (options.quantize == Quantization::kNf4) nn::quantize(model);
  if (options.quantize == Quantization::kNone) {
    for (const nn::Parameter& parameter : model.parameters()) ModuleAccess::storage(parameter).quantized = false;
  }
  if (task.missing_weights) assume_format(model, *task.missing_weights, options.quantize == Quantization::kNf4);
}

bool has_adapters(const nn::Module& model) { return !nn::adapted_layers(model).empty(); }

bool is_quantized(const nn::Module& model) {
  return std::ranges::any_of(model.parameters(), [](const nn::Parameter& each) {
    return ModuleAccess::spec(each).format == WeightFormat::kNf4;
  });
}

std::optional<models::AdapterDescription> describe_adapter(const nn::Module& model, const models::ModelSource& source) {
  if (!has_adapters(model) || std::ranges::any_of(nn::base_parameters(model), &nn::Parameter::trainable)) return {};
  const auto* stack = dynamic_cast<const models::Stack*>(&model);
  return models::AdapterDescription::of(model,
                                        source.is_pretrained() || stack == nullptr ? source.origin() : stack->origin);
}

std::string describe_lora(const nn::Module& model) {
  const std::vector<nn::Linear*> layers = nn::adapted_layers(model);
  if (layers.empty()) return "off";
  uint64_t hash = 0;
  for (const nn::Linear* layer : layers) hash = derive_key(hash, layer->path());
  const nn::LoraOptions& options = layers.front()->adapter()->options;
  return fmt::format("rank {}, scale {}, {} layers with hash {:08x}", options.rank, options.scale(), layers.size(),
                     hash >> 32);
}

}  // namespace fsdp::trainer
