// The weights of a language model with an adapter merged into them, computed as they are read.
#pragma once

#include "hub/adapter.h"
#include "sharding/checkpoint/checkpoint.h"

namespace fsdp::trainer {

/// Returns the adapter that a checkpoint of fsdp train holds, if any. Throws if it leaves out a base that it cannot
/// name.
std::optional<models::Adapter> find_adapter(const Checkpoint& checkpoint);

/// Merges the adapter of a checkpoint, whose `config` is the model's. Throws unless the base has the same fingerprints.
std::shared_ptr<const StateSource> merge(const Checkpoint& checkpoint, const models::Adapter& adapter,
                                         const models::Config& config);

/// Merges the adapter of a model that was loaded from its folder, and returns the merged model's files too.
std::pair<std::shared_ptr<const StateSource>, models::ModelFiles> merge(const Path& adapter_folder);

}  // namespace fsdp::trainer
