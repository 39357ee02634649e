// What a run does to its model before planning: --lora, --freeze and --quantize.
#pragma once

#include "fsdp/trainer.h"
#include "hub/adapter.h"
#include "trainer/task.h"

namespace fsdp::trainer {

/// The task's model is not sharded yet.
void adapt_model(const Task& task, const TrainOptions& options);

bool has_adapters(const nn::Module& model);
bool is_quantized(const nn::Module& model);

/// Returns what the run writes as adapter/. It writes none if the model has no adapters, or trains more than those.
std::optional<models::AdapterDescription> describe_adapter(const nn::Module& model, const models::ModelSource& source);

/// Returns a text that checkpoints keep and compare.
std::string describe_lora(const nn::Module& model);

}  // namespace fsdp::trainer
