#include "trainer/plan/strategy.h"

#include <fnmatch.h>

#include <algorithm>

#include "fsdp/core/format.h"
#include "fsdp/models/model.h"
#include "fsdp/nn/batch_norm.h"
#include "fsdp/nn/recompute.h"
#include "runtime/check.h"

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

/// This is settled beforehand, since the plan depends on it.
bool can_share_shards(const TrainOptions& options, const DryJob& job, int64_t parameters) {
  constexpr double kSpareBytesPerRank = 16 << 20;  // For the links between ranks, and Open MPI's own.
  if (job.space != Space::kHost || !job.ranks.one_host()) return false;
  const int copies = options.shard_size > 0 ? job.ranks.size / options.shard_size : 1;
  const double bytes = static_cast<double>(parameters * size_of(options.param_dtype.value())) * copies;
  std::error_code absent;
  const std::filesystem::space_info space = std::filesystem::space(CommunicatorOptions().shared_memory, absent);
  return !absent && static_cast<double>(space.available) >= bytes + kSpareBytesPerRank * job.ranks.size;
}

void freeze_matches(const nn::Module& model, const std::string& pattern) {
  const auto matches = [&](const std::string& name) { return fnmatch(pattern.c_str(), name.c_str(), 0) == 0; };
  std::vector<nn::Parameter> parameters = model.parameters();
  bool found = false;
  for (const nn::Parameter& parameter : parameters) {
    if (std::ranges::none_of(parameter.names(), matches)) continue;
    parameter.freeze();
    found = true;
  }
  if (std::ranges::any_of(parameters, &nn::Parameter::trainable)) {  // The example should be of use.
    std::erase_if(parameters, std::not_fn(&nn::Parameter::trainable));
  }
  require(found, "--freeze {} matches no parameter. It must match whole names, such as '{}'; * stands for any text",
          quote(pattern), parameters[parameters.size() / 2].name());
}

/// The blocks of a module that is no Stack are its outermost modules with a number for a name, such as "layers.0".
std::vector<nn::Module*> numbered_blocks(const nn::Module& module) {
  std::vector<nn::Module*> blocks;
  if (module.wrapping() == nn::Module::Wrapping::kWhole) return blocks;
  for (const auto& child : module.children()) {
    const std::string path = child->path();
    const bool numbered = path.find_first_not_of("0123456789", path.rfind('.') + 1) == std::string::npos;
    if (numbered && child->wrapping() != nn::Module::Wrapping::kNotItself && !child->parameters().empty()) {
      blocks.push_back(child.get());
    } else {
      std::ranges::copy(numbered_blocks(*child), std::back_inserter(blocks));
    }
  }
  return blocks;
}

}  // namespace

Strategy usual_strategy(const TrainOptions& options, int64_t micro_batch, const DryJob& job, int64_t parameters) {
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

EngineOptions engine_options(const Strategy& strategy, const TrainOptions& options) {
  return {.seed = options.seed,
          .gradients = EngineOptions::Combine::kSum,
          .prefetch = strategy.prefetch,
          .shard_size = options.shard_size,
          .offload = {.to = strategy.offload, .folder = options.offload_dir},
          .shared_shards = strategy.shared_shards,
          .matrices_first = true};
}

void freeze(const nn::Module& model, const std::vector<std::string>& patterns) {
  require(!model.parameters().empty(), "the model has no parameters. Declare them with add_parameter or add_module");
  for (const std::string& pattern : patterns) freeze_matches(model, pattern);
  require(std::ranges::any_of(model.parameters(), &nn::Parameter::trainable),
          "--freeze leaves nothing to train. Give a narrower pattern");
}

void shard_model(const Task& task, nn::JobContext& context, const Strategy& strategy, const TrainOptions& options) {
  nn::Module& model = task.model();
  auto* const stack = dynamic_cast<models::Stack*>(&model);
  const std::vector<nn::Module*> blocks = stack != nullptr ? stack->blocks() : numbered_blocks(model);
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
