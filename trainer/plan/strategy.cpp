#include "trainer/plan/strategy.h"

#include "fsdp/nn/recompute.h"
#include "runtime/check.h"

namespace fsdp::trainer {
namespace {

/// Settled beforehand, since the plan depends on it.
bool can_share_shards(const StepOptions& options, const DryJob& job, int64_t parameters) {
  constexpr double kSpareBytesPerRank = 16 << 20;  // For the links between ranks, and Open MPI's own.
  if (job.space != Space::kHost || !job.ranks.one_host()) return false;
  const int copies = options.shard_size > 0 ? job.ranks.size / options.shard_size : 1;
  const double bytes = static_cast<double>(parameters * size_of(options.compute_dtype())) * copies;
  std::error_code absent;
  const std::filesystem::space_info space = std::filesystem::space(CommunicatorOptions().shared_memory, absent);
  return !absent && static_cast<double>(space.available) >= bytes + kSpareBytesPerRank * job.ranks.size;
}

}  // namespace

Strategy Strategy::usual(const StepOptions& options, int64_t micro_batch, const DryJob& job, int64_t parameters) {
  require(options.shard_size == 0 || job.ranks.size % options.shard_size == 0,
          "--shard-size {} does not divide the number of ranks, which is {}. Give one that does", options.shard_size,
          job.ranks.size);
  return {.micro_batch = micro_batch,
          .reshard = options.reshard.value_or(true),
          .prefetch = options.prefetch.value_or(1),
          .recompute = options.recompute.value_or(false),
          .offload = options.offload.value_or(Offload::kNone),
          .shared_shards = can_share_shards(options, job, parameters)};
}

std::string Strategy::describe() const {
  return fmt::format("--micro-batch {}{} --prefetch {}{} --offload {}", micro_batch, reshard ? "" : " --no-reshard",
                     prefetch, recompute ? " --recompute" : "", to_option(offload));
}

EngineOptions Strategy::engine_options(const StepOptions& options) const {
  return {.seed = options.seed,
          .gradients = EngineOptions::Combine::kSum,
          .prefetch = prefetch,
          .shard_size = options.shard_size,
          .offload = {.to = offload, .folder = options.offload_folder},
          .shared_shards = shared_shards,
          .matrices_first = true};
}

nn::ShardOptions Strategy::apply(models::Stack& model, nn::Context& context, const StepOptions& options) const {
  if (recompute) {
    for (nn::Module* block : model.blocks()) nn::checkpoint_activations(*block, context);
  }
  if (prefetch > 0) model.keep_last_block_gathered();  // In the room that its prefetch would take.
  const Precision precision{options.compute_dtype(), options.reduce_dtype};
  return {precision, reshard ? std::nullopt : std::optional(false)};
}

std::string_view to_option(Offload offload) {
  return offload == Offload::kNone ? "none" : offload == Offload::kHost ? "cpu" : "disk";
}

}  // namespace fsdp::trainer
