// Moves the adapters of a sharded model to and from files, apart or merged into their base.
#pragma once

#include "hub/adapter.h"
#include "sharding/engine.h"

namespace fsdp::models {

/// Rank 0 writes all of the engine's weights, each with its adapter's product added, into a folder that exists.
/// Collective, as are the next two.
void save_merged_weights(const nn::Module& model, Engine& engine, const Path& folder, const ExportOptions& options);

/// Rank 0 writes the adapters in PEFT's format. Only its `description` counts.
void save_adapter_weights(const nn::Module& model, Engine& engine, const Path& folder,
                          const AdapterDescription& description);

/// Gives the adapters the weights of one that was saved from such a model.
void load_adapter_weights(const nn::Module& model, Engine& engine, const Adapter& adapter);

}  // namespace fsdp::models
