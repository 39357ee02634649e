#include "platform/plugin.h"
#include "runtime/check.h"
#include "trainer/commands/commands.h"
#include "trainer/commands/declared_model.h"
#include "trainer/machine.h"
#include "trainer/plan/budget.h"
#include "trainer/plan/report.h"

namespace fsdp::trainer {
namespace {

/// The GPU that each rank of the planned job has to itself, and the memory of its host.
struct PlannedMachine {
  std::optional<GpuShare> gpu;
  bool is_this_one = true;  // The host memory of another machine is not known, so it is taken to be enough.
};

PlannedMachine choose_gpu_machine(const PlanOptions& options, const Logger& log) {
  constexpr int64_t kH100Bytes = int64_t{79} << 30;  // CUDA reports a little more for the 80 GB card.
  const auto elsewhere = [](int64_t bytes) { return PlannedMachine{GpuShare{bytes, bytes, true}, false}; };
  if (options.gpu_bytes > 0) return elsewhere(options.gpu_bytes);
  try {
    const GpuInfo gpu = load_cuda_plugin().describe_gpu(0);
    return {GpuShare{gpu.total_bytes, gpu.free_bytes, gpu.has_bf16}};
  } catch (const Error&) {
    const int64_t budget = options.train.step.memory_budget;
    if (budget == 0)
      log.info("no GPU can be used here, so the plan is for an 80 GB H100. For another, give --gpu-memory");
    return elsewhere(budget > 0 ? budget : kH100Bytes);
  }
}

}  // namespace

void run(const PlanOptions& options, MpiJob& job) {
  constexpr int64_t kBlankSamples = int64_t{1} << 32;  // Enough for any number of steps.
  TrainOptions train = options.train;
  require(options.gpu_bytes == 0 || train.job.device != DeviceChoice::kCpu,
          "--gpu-memory has no effect with --device cpu. Leave it out, or give --memory-budget");
  // This process reads the files. It needs a GPU only to find out whether train would take one.
  const bool for_gpus = train.job.device == DeviceChoice::kCuda || options.gpu_bytes > 0;
  JobOptions here = train.job;
  here.threads.reset();
  if (for_gpus) here.device = DeviceChoice::kCpu;
  const Rank rank(job, here);
  const Space space = for_gpus ? Space::kDevice : rank.device().space();
  const int ranks = options.ranks.value_or(rank.host().size());
  const PlannedMachine machine = space == Space::kDevice ? choose_gpu_machine(options, rank.log()) : PlannedMachine();
  train.step.param_dtype = choose_param_dtype(train.step.param_dtype, machine.gpu, rank.log());

  require(!train.data.empty() || (train.val_data.empty() && train.val_fraction == 0),
          "validation can be planned only with the data. Add --data, or leave it out");
  const auto declared = DeclaredModel::find(train.model, rank.log(), train.step.dropout);
  const Tasks tasks = train.data.empty() ? Tasks{declared->open_blank(train.step, kBlankSamples)}
                                         : declared->open_for_training(train, rank, nullptr);
  tasks.check(train);
  Run run{.options = train.step,
          .settings = choose_settings(train, declared->source, *tasks.training, ranks),
          .training = *tasks.training,
          .validation = tasks.validation.get(),
          .eval_every = train.eval_every,
          .job = DryJob::on(space, ranks, options.hosts, train.job.threads, train.job.deterministic)};
  if (machine.gpu) run.capacity.gpu_bytes = machine.gpu->total_bytes;
  if (machine.is_this_one) run.capacity.host_bytes = rank_memory_bytes(run.job.ranks.per_host, run.job.threads);
  const Plan plan = make_plan(run);
  if (plan.peak_bytes() > run.memory_limit()) {
    // Without a budget the table is still of use, since it shows what a larger machine would need.
    if (run.has_budget()) fail("{}", explain_misfit(run, plan));
    rank.log().warn("fsdp train would refuse this, since " + explain_misfit(run, plan));
  }
  warn_of_idle_ranks(run.settings.global_batch, plan.strategy.micro_batch, ranks, rank.log());

  // The rates that are given are for the estimate alone: train would choose by the usual ones.
  if (options.teraflops) run.rates.flops = *options.teraflops * 1e12;
  if (options.link_rate > 0)
    (options.hosts > 1 ? run.rates.network_bytes : run.rates.link_bytes) = static_cast<double>(options.link_rate);
  const bool timed = options.teraflops || options.link_rate > 0;
  const StepCost cost = estimate_step(run, plan.strategy);
  print(job, options.json ? plan_as_json(run, plan, cost, timed) : plan_as_text(run, plan, cost, train.model, timed));
}

}  // namespace fsdp::trainer
