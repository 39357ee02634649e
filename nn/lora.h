// The library's side of LoRA.
#pragma once

#include "fsdp/nn/layers.h"

namespace fsdp::nn {

inline constexpr std::string_view kLoraA = "lora_A.weight";
inline constexpr std::string_view kLoraB = "lora_B.weight";

/// These list layers in the order of Module::modules.
std::vector<Linear*> linear_layers(const Module& model);
std::vector<Linear*> adapted_layers(const Module& model);

/// Returns all of a model's parameters but those of its adapters.
std::vector<Parameter> base_parameters(const Module& model);

/// Gives each of the layers an adapter, and makes the rest of the model their base.
void adapt_layers(Module& model, const std::vector<Linear*>& layers, const LoraOptions& options);

/// Gives `twin`, a new model of the same shape, the adapters of `model`, and freezes and stores its parameters alike.
void copy_adaptation(const Module& model, Module& twin);

}  // namespace fsdp::nn
