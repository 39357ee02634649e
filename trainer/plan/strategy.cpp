#include "trainer/plan/strategy.h"

#include "fsdp/models/model.h"
#include "fsdp/nn/batch_norm.h"
#include "fsdp/nn/recompute.h"
#include "nn/module_access.h"
#include "runtime/check.h"
#include "sharding/weight_format.h"

namespace fsdp {

std::string Strategy::describe() const {
  return fmt::format("--micro-batch {}{} --prefetch {}{} --offload {}", micro_batch, reshard ? "" : " --no-reshard",
                     prefetch, recompute ? " --recompute" : "", to_string(offload));
}

std::string_view to_string(Offload offload) {
  return offload == Offload::kNone ? "none" : offload == Offload::kHost ? "cpu" : "disk";
}

namespace trainer {
namespace {

int64_t gathered_bytes(const nn::Module& model, DType param_dtype) {
  int64_t bytes = 0;
  for (const nn::Parameter& parameter : model.parameters()) {
    const WeightFormat format = nn::ModuleAccess::spec(parameter).format;
    bytes += stored_numel(format, parameter.shape().numel()) *
             size_of(format == WeightFormat::kFloat32 ? param_dtype : stored_dtype(format));
  }
  return bytes;
}

/// This is settled beforehand, since the plan depends on it.
bool can_share_shards(const TrainOptions& options, const DryJob& job, const nn::Module& model) {
  constexpr double kSpareBytesPerRank = 16 << 20;  // For the links between ranks, and Open MPI's own.
  if (!options.shared_shards || job.space != Space::kHost || !job.ranks.one_host()) return false;
  const int copies = options.shard_size > 0 ? job.ranks.size / options.shard_size : 1;
  const double bytes = static_cast<double>(gathered_bytes(model, options.param_dtype.value())) * copies;
  std::error_code absent;
  const std::filesystem::space_info space = std::filesystem::space(CommunicatorOptions().shared_memory, absent);
  return !absent && static_cast<double>(space.available) >= bytes + kSpareBytesPerRank * job.ranks.size;
}

}  // namespace

Strategy usual_strategy(const TrainOptions& options, int64_t micro_batch, const DryJob& job, const nn::Module& model) {
  require(options.shard_size == 0 || job.ranks.size % options.shard_size == 0,
          "--shard-size {} does not divide the number of ranks, which is {}. Give one that does", options.shard_size,
          job.ranks.size);
  return {.micro_batch = micro_batch,
          .reshard = options.reshard.value_or(true),
          .prefetch = options.prefetch.value_or(1),
          .recompute = options.recompute.value_or(false),
          .offload = options.offload.value_or(Offload::kNone),
          .shared_shards = can_share_shards(options, job, model)};
}

EngineOptions engine_options(const Strategy& strategy, const TrainOptions& options) {
  return {.seed = options.seed,
          .gradients = EngineOptions::Combine::kSum,
          .prefetch = strategy.prefetch,
          .shard_size = options.shard_size,
          .offload = {.to = strategy.offload, .folder = options.offload_dir},
          .shared_shards = strategy.shared_shards,
          .matrices_first = true,
          .vectors_apart = options.optimizer.target<Muon>() != nullptr};
}

void shard_model(const Task& task, nn::JobContext& context, const Strategy& strategy, const TrainOptions& options) {
  nn::Module& model = task.model();
  auto* const stack = dynamic_cast<models::Stack*>(&model);
  const std::vector<nn::Module*> blocks = model.find_blocks();
  // Buffers such as running statistics change by less than a half type's precision in a step.
  const nn::ShardOptions unit{{options.param_dtype.value(), options.reduce_dtype, DType::kFloat32},
                              strategy.reshard ? std::nullopt : std::optional(false)};
  if (task.mixes_samples()) nn::synchronize_batch_norms(model, context.group());
  if (strategy.recompute) {
    for (nn::Module* block : blocks) nn::checkpoint_activations(*block, context);
  }
  if (stack != nullptr) {
    if (strategy.prefetch > 0) stack->keep_last_block_gathered();  // It has the room that its prefetch would take.
    return stack->shard(context, unit);
  }
  for (nn::Module* block : blocks) nn::fully_shard(*block, context, unit);
  nn::fully_shard(model, context, unit);
}

}  // namespace trainer
}  // namespace fsdp
