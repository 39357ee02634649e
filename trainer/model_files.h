#pragma once

#include <map>
#include <string>

#include "models/model_source.h"

namespace fsdp::trainer {

/// All that a Hugging Face folder holds beside the weights, by path within it.
using ModelFiles = std::map<std::string, std::string>;

/// Returns the files with a generation config that stops where the model's records and turns end.
ModelFiles with_stop_tokens(const ModelFiles& files);

/// With the config saying that the weights are `dtype`.
void write_model_files(const Path& folder, const ModelFiles& files, DType dtype);

}  // namespace fsdp::trainer
