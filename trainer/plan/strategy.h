#pragma once

#include "fsdp/models/model.h"
#include "nn/fully_shard.h"
#include "platform/dry_platform.h"
#include "trainer/commands/options.h"

namespace fsdp::trainer {

/// The settings that trade memory for time. Only the micro-batch can change a result.
struct Strategy {
  /// What the options give, and the defaults for the rest.
  static Strategy usual(const StepOptions& options, int64_t micro_batch, const DryJob& job, int64_t parameters);

  auto operator<=>(const Strategy&) const = default;

  /// The options that select it.
  std::string describe() const;

  EngineOptions engine_options(const StepOptions& options) const;
  /// Checkpoints the model's blocks if it recomputes, and says how to shard it.
  nn::ShardOptions apply(models::Stack& model, nn::Context& context, const StepOptions& options) const;

  int64_t micro_batch = 1;
  bool reshard = true;
  int prefetch = 1;
  bool recompute = false;
  Offload offload = Offload::kNone;
  bool shared_shards = false;  // No option: it is on wherever it can be.
};

std::string_view to_option(Offload offload);

}  // namespace fsdp::trainer
