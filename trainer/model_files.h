#pragma once

#include <map>
#include <string>

#include "fsdp/models.h"

namespace fsdp::trainer {

using models::ModelFiles;
using models::write_model_files;

/// Returns the files with a generation config that stops where the model's records and turns end.
ModelFiles with_stop_tokens(const ModelFiles& files);

}  // namespace fsdp::trainer
