#include "nn/lora.h"

#include <fnmatch.h>

#include <algorithm>
#include <cmath>

#include "fsdp/core/format.h"
#include "fsdp/nn/experts.h"
#include "nn/module_access.h"
#include "runtime/check.h"

namespace fsdp::nn {
namespace {

/// A model's layers are as open to change as the handles of its parameters are.
template <class Layer>
std::vector<Layer*> layers_in(const Module& module) {
  std::vector<Layer*> layers;
  for (const Module* each : module.modules()) {
    if (const auto* layer = dynamic_cast<const Layer*>(each)) layers.push_back(const_cast<Layer*>(layer));
  }
  return layers;
}

bool is_tied(const Parameter& parameter) { return parameter.names().size() > 1; }

bool is_target(const Linear& layer, const std::string& pattern) {
  const auto matches = [](const std::string& glob, const std::string& name) {
    return fnmatch(glob.c_str(), name.c_str(), 0) == 0;
  };
  return matches(pattern, layer.path()) || matches("*." + pattern, layer.path()) ||
         matches(pattern, layer.path() + ".weight");
}

std::vector<Linear*> usual_targets(const Module& model) {
  const std::vector<Module*> blocks = model.find_blocks();
  std::vector<Linear*> layers = blocks.empty() ? linear_layers(model) : std::vector<Linear*>();
  for (const Module* block : blocks) std::ranges::copy(linear_layers(*block), std::back_inserter(layers));
  std::erase_if(layers, [](const Linear* layer) { return is_tied(layer->weight); });
  require(!layers.empty(), "LoRA adapts linear layers, and the model's blocks have none. Name others as its targets");
  return layers;
}

std::vector<Linear*> find_targets(const Module& model, const std::vector<std::string>& patterns) {
  std::vector<Linear*> layers = linear_layers(model);
  require(!layers.empty(), "LoRA adapts linear layers, and the model has none. Train it without LoRA");
  if (patterns.empty()) return usual_targets(model);
  for (const std::string& pattern : patterns) {
    require(std::ranges::any_of(layers, [&](const Linear* layer) { return is_target(*layer, pattern); }),
            "the LoRA target {} matches no linear layer. Give a layer's path, such as '{}', or its end; * stands for "
            "any text",
            quote(pattern), layers[layers.size() / 2]->path());
  }
  std::erase_if(layers, [&](const Linear* layer) {
    return std::ranges::none_of(patterns, [&](const std::string& pattern) { return is_target(*layer, pattern); });
  });
  return layers;
}

void require_unsharded(const Module& model, std::string_view action) {
  for (const Parameter& parameter : model.parameters()) {
    require(!parameter.sharded(), "'{}' is sharded already. Call {} before you shard the model", parameter.name(),
            action);
  }
}

}  // namespace

float LoraOptions::scale() const {
  const auto size = static_cast<double>(rank);
  return static_cast<float>(alpha.value_or(2 * size) / (rank_stabilized ? std::sqrt(size) : size));
}

std::vector<Linear*> linear_layers(const Module& model) { return layers_in<Linear>(model); }

std::vector<Linear*> adapted_layers(const Module& model) {
  std::vector<Linear*> layers = linear_layers(model);
  std::erase_if(layers, [](const Linear* layer) { return layer->adapter() == nullptr; });
  return layers;
}

std::vector<Parameter> base_parameters(const Module& model) {
  std::vector<Parameter> parameters = model.parameters();
  std::erase_if(parameters, ModuleAccess::is_of_adapter);
  return parameters;
}

void adapt_layers(Module& model, const std::vector<Linear*>& layers, const LoraOptions& options) {
  constexpr int64_t kMaxRank = 65536;
  require_unsharded(model, "add_lora");
  require(adapted_layers(model).empty(), "the model has adapters already. Train those, or merge them first");
  require(options.rank >= 1 && options.rank <= kMaxRank, "LoRA's rank is {}. Give from 1 to {}", options.rank,
          kMaxRank);
  require(options.scale() > 0 && std::isfinite(options.scale()), "LoRA's alpha is {}. Give a positive number",
          options.alpha.value_or(0));
  require(options.dropout >= 0 && options.dropout < 1, "LoRA's dropout is {}. Give at least 0 and less than 1",
          options.dropout);
  for (const Linear* layer : layers) {
    require(!is_tied(layer->weight),
            "'{}' shares its weight with '{}', so an adapter could not be merged into it. Leave it out of the targets",
            layer->path(), layer->weight.name());
  }
  for (const Parameter& parameter : model.parameters()) {
    parameter.freeze();
    ModuleAccess::storage(parameter).base = true;
  }
  LoraOptions own = options;
  own.alpha = options.alpha.value_or(2 * static_cast<double>(options.rank));
  own.targets.clear();
  for (Linear* layer : layers) ModuleAccess::add_adapter(*layer, own);
}

void add_lora(Module& model, const LoraOptions& options) {
  adapt_layers(model, find_targets(model, options.targets), options);
}

void copy_adaptation(const Module& model, Module& twin) {
  const std::vector<Linear*> layers = linear_layers(model), twin_layers = linear_layers(twin);
  for (size_t i = 0; i < std::min(layers.size(), twin_layers.size()); ++i) {
    const LoraAdapter* adapter = layers[i]->adapter();
    if (adapter != nullptr && twin_layers[i]->adapter() == nullptr)
      ModuleAccess::add_adapter(*twin_layers[i], adapter->options);
  }
  const std::vector<Parameter> parameters = model.parameters(), twins = twin.parameters();
  require(parameters.size() == twins.size(), "the model has other parameters each time that it is made. Make it alike");
  for (size_t i = 0; i < parameters.size(); ++i) {
    parameters[i].trainable() ? twins[i].unfreeze() : twins[i].freeze();
    ModuleAccess::storage(twins[i]) = ModuleAccess::storage(parameters[i]);
  }
}

std::vector<Parameter> hidden_matrices(const Module& model) {
  std::vector<Parameter> matrices;
  for (const Module* block : model.find_blocks()) {
    std::vector<Parameter> own = block->parameters();
    std::erase_if(own, [](const Parameter& each) { return each.shape().dims() != 2 || is_tied(each); });
    for (const Embedding* table : layers_in<Embedding>(*block)) std::erase(own, table->weight);
    for (const auto* mixture : layers_in<MixtureOfExperts>(*block))
      own.insert(own.end(), {mixture->gate_up, mixture->down});
    matrices.insert(matrices.end(), own.begin(), own.end());
  }
  return matrices;
}

void quantize(Module& model) {
  require_unsharded(model, "quantize");
  std::vector<Parameter> matrices = hidden_matrices(model);
  std::erase_if(matrices, [](const Parameter& each) { return each.trainable() || ModuleAccess::is_of_adapter(each); });
  // A router is small, and a slight change in it sends tokens to other experts.
  for (const auto* mixture : layers_in<MixtureOfExperts>(model)) std::erase(matrices, mixture->router);
  require(!matrices.empty(),
          "only the frozen matrices of a model's blocks are quantised, and there are none. Add LoRA, or freeze some");
  for (const Parameter& matrix : matrices) ModuleAccess::storage(matrix).quantized = true;
}

WithoutAdapters::WithoutAdapters(Context& context)
    : context_(context), before_(std::exchange(context.mode().adapters_enabled, false)) {}

WithoutAdapters::~WithoutAdapters() { context_.mode().adapters_enabled = before_; }

}  // namespace fsdp::nn
