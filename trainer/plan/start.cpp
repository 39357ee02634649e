#include "trainer/plan/start.h"

#include "fsdp/core/format.h"
#include "runtime/check.h"
#include "trainer/machine.h"
#include "trainer/plan/report.h"
#include "trainer/plan/search.h"

namespace fsdp::trainer {
namespace {

/// Every rank gets rank 0's plan, since ranks on other machines might choose otherwise.
MemoryPlan agree_on_plan(Communicator& host, const PlannedRun& run) {
  static_assert(std::is_trivially_copyable_v<MemoryPlan>);
  MemoryPlan plan;
  if (host.rank() == 0) plan = make_plan(run);
  host.broadcast(Tensor::borrow(&plan, sizeof plan, DType::kUInt8), 0, "the plan").wait();
  return plan;
}

/// The plan must do for the rank with the most threads and for the rank with the least memory.
void widen_to_all_ranks(const JobState& job, PlannedRun& run) {
  spare_address_space();
  std::array<int64_t, 2> most{run.job.threads, -rank_memory_bytes(job.topology().local_size, run.job.threads)};
  job.host().all_reduce(Tensor::borrow(most), Reduction::kMax, "threads and memory").wait();
  run.job.threads = static_cast<int>(most[0]);
  run.capacity.host_bytes = -most[1];
}

/// Plans go by a GPU's total memory, so this is where another process that holds some of it is noticed.
void require_free_gpu_memory(const GpuShare& gpu, const MemoryPlan& plan) {
  constexpr int64_t kSpareShare = 20;  // The libraries take some more once they run.
  const int64_t least_spare_bytes = std::min(gpu.free_bytes / 100, int64_t{512} << 20);
  require(plan.peak_bytes() + least_spare_bytes <= gpu.free_bytes,
          "each rank needs {} of GPU memory, but one has only {} free of its {}. Another process probably holds the "
          "rest, and nvidia-smi lists those. Stop it, choose other GPUs with CUDA_VISIBLE_DEVICES, or give "
          "--memory-budget {} to train in what is left",
          format_bytes(plan.peak_bytes()), format_bytes(gpu.free_bytes), format_bytes(gpu.total_bytes),
          as_size_option(gpu.free_bytes - gpu.free_bytes / kSpareShare));
}

void explain(const Logger& log, const PlannedRun& run, const MemoryPlan& plan) {
  const Offload offload = plan.strategy.offload;
  if (run.was_chosen(plan.strategy)) log.info(describe_choice(run, plan));
  if (run.options.memory_budget == 0 && offload != Offload::kDisk && !run.options.offload_dir.empty()) {
    log.info("--offload-dir is not used, since this run offloads nothing to disk");
  }
  if (offload == Offload::kHost && !run.on_gpu()) {
    log.info("--offload cpu saves nothing when training on the CPU. --offload disk does");
  }
}

}  // namespace

MemoryPlan start_by_plan(JobState& job, PlannedRun run) {
  widen_to_all_ranks(job, run);
  const std::optional<GpuShare> gpu = least_gpu_share(job);
  if (gpu) run.capacity.gpu_bytes = gpu->total_bytes;
  const MemoryPlan plan = agree_on_plan(job.host(), run);
  if (plan.peak_bytes() > run.memory_limit()) fail("{}", explain_misfit(run, plan));
  explain(job.log(), run, plan);
  if (gpu) require_free_gpu_memory(*gpu, plan);
  require_host_memory(job, gpu ? plan.memory.host.total() : plan.peak_bytes(),
                      format_count(static_cast<double>(run.parameters())) + " parameters need, with these settings,",
                      gpu ? "Use more machines or a smaller model, or give --offload none" : "Lower --memory-budget");

  Device& device = job.device();
  // On a CPU that is short of memory, the limit also keeps a checkpoint's snapshot within it.
  if (run.has_budget() || (!gpu && run.was_chosen(plan.strategy))) device.budget().set_limit(run.memory_limit());
  // Batches of ever other shapes would each add segments of their own sizes. In one range, they all find room.
  if (run.shapes_vary()) device.pool(Use::kActivations).reserve(plan.memory.device.activations);
  if (run.shapes_vary() || job.threads() != run.job.threads)
    device.pool(Use::kWorkspace).reserve(plan.kernel_workspace_bytes);
  EngineOptions options = engine_options(plan.strategy, run.options);
  options.offload.threads = job.threads();
  options.offload.log = job.log();
  job.configure(options);
  return plan;
}

}  // namespace fsdp::trainer
