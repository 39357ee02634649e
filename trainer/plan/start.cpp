#include "trainer/plan/start.h"

#include "runtime/check.h"
#include "runtime/format.h"
#include "trainer/machine.h"
#include "trainer/plan/budget.h"

namespace fsdp::trainer {
namespace {

/// Rank 0's, since ranks on other machines might choose otherwise.
Plan agree_on_plan(Communicator& host, const Run& run) {
  static_assert(std::is_trivially_copyable_v<Plan>);
  Plan plan;
  if (host.rank() == 0) plan = make_plan(run);
  host.broadcast(Tensor::borrow(&plan, sizeof plan, DType::kUInt8), 0, "the plan").wait();
  return plan;
}

void explain(const Logger& log, const Run& run, const Plan& plan) {
  const Offload offload = plan.strategy.offload;
  if (run.options.memory_budget > 0) {
    log.info(fmt::format(
        "for a budget of {}, the choice is {}: each rank holds {}{}", format_bytes(run.options.memory_budget),
        plan.strategy.describe(), format_bytes(plan.peak_bytes()),
        offload == Offload::kDisk ? fmt::format(", and {} on disk", format_bytes(plan.memory.disk.total())) : ""));
  } else if (offload != Offload::kDisk && !run.options.offload_folder.empty()) {
    log.info("--offload-dir is not used without --offload disk");
  }
  if (offload == Offload::kHost && run.job.space == Space::kHost) {
    log.info("--offload cpu saves nothing when training on the CPU. --offload disk does");
  }
}

}  // namespace

Plan start_by_plan(Rank& rank, Run run) {
  freeze(run.training.model(), run.options.freeze);
  run.host_bytes_per_rank = host_memory_bytes() / rank.ranks_on_host();
  std::array most_threads{run.job.threads};
  rank.host().all_reduce(Tensor::borrow(most_threads), Reduction::kMax, "threads").wait();
  run.job.threads = most_threads[0];
  const Plan plan = agree_on_plan(rank.host(), run);
  explain(rank.log(), run, plan);
  Device& device = rank.device();
  rank.require_memory(
      device.space() == Space::kHost ? plan.peak_bytes() : plan.memory.host.total(),
      format_count(static_cast<double>(run.parameters())) + " parameters need, with these settings,",
      "Use more machines or a smaller model, or give a --memory-budget, which chooses settings that fit");

  if (run.options.memory_budget > 0) device.budget().set_limit(run.options.memory_budget);
  // Batches of ever other shapes would each add segments of their own sizes. In one range, they all find room.
  if (run.shapes_vary()) device.pool(Use::kActivations).reserve(plan.memory.device.activations);
  if (run.shapes_vary() || rank.threads() != run.job.threads)
    device.pool(Use::kWorkspace).reserve(plan.kernel_workspace_bytes);
  EngineOptions options = plan.strategy.engine_options(run.options);
  options.offload.threads = rank.threads();
  options.offload.log = rank.log();
  rank.start(options);
  return plan;
}

}  // namespace fsdp::trainer
