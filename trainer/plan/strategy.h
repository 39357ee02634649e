// What a strategy means for the engine and for the model.
#pragma once

#include "fsdp/trainer.h"
#include "platform/dry_platform.h"
#include "sharding/engine.h"
#include "trainer/task.h"

namespace fsdp::trainer {

/// Returns what the options give, and the defaults for the rest.
Strategy usual_strategy(const TrainOptions& options, int64_t micro_batch, const DryJob& job, const nn::Module& model);

EngineOptions engine_options(const Strategy& strategy, const TrainOptions& options);

/// Shards the task's model, with activation checkpointing of its blocks if the strategy recomputes. Collective.
void shard_model(const Task& task, nn::JobContext& context, const Strategy& strategy, const TrainOptions& options);

}  // namespace fsdp::trainer
