#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "models/config.h"

namespace fsdp::models {

std::vector<std::string_view> preset_names();

/// The config.json that a preset stands for, if there is one of that name.
std::optional<Config> find_preset(std::string_view name);

/// The Hugging Face name of the trained model that people also call by this preset's name, if there is one.
std::optional<std::string_view> trained_namesake(std::string_view preset);

}  // namespace fsdp::models
