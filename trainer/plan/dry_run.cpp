#include "trainer/plan/dry_run.h"

#include <set>

#include "runtime/arithmetic.h"
#include "trainer/commands/setup.h"
#include "trainer/tracer.h"

namespace fsdp::trainer {
namespace {

/// A first step learns what to prefetch, a second does it, and a third finds the pools as all later ones do.
constexpr int64_t kSteps = 3;
/// A first, a middle and a last micro-batch. More in the middle change nothing but the time.
constexpr int64_t kRounds = 3;

/// One rank of the run.
class DryRank {
 public:
  DryRank(const Run& run, const Strategy& strategy, int rank)
      : run_(run),
        strategy_(strategy),
        round_samples_(run.job.ranks.size * strategy.micro_batch),
        job_(open(run, strategy, rank)),
        context_(job_),
        stand_in_(run.training.stand_ins()),
        settings_(run.settings) {
    settings_.micro_batch = strategy.micro_batch;
    settings_.global_batch = shorten(settings_.global_batch, round_samples_, kRounds);
    settings_.steps = std::max(settings_.steps, kSteps);
    settings_.shuffle = false;
    settings_.last_batch.reset();
  }

  /// Returns the memory that the rank holds. The rank starts with one range of `activation_bytes`.
  Plan measure_memory(int64_t activation_bytes) {
    JobAccess::state(job_).device().pool(Use::kActivations).reserve(activation_bytes);
    const auto task = shard_stand_in(run_.training.length());
    Trainer trainer(context_, *task, settings_);
    const std::optional<int64_t>& last_batch = run_.settings.last_batch;
    const int64_t steps = std::min(run_.settings.steps, kSteps + (last_batch ? 1 : 0));
    for (int64_t step = 1; step <= steps; ++step) {
      if (step == steps && last_batch) trainer.set_global_batch(shorten(*last_batch, round_samples_, kRounds));
      trainer.step(step);
      if (step == steps || (run_.eval_every > 0 && step % run_.eval_every == 0)) validate();
    }
    return {strategy_, MemoryUse::of(nn::engine_of(context_)),
            JobAccess::state(job_).device().pool(Use::kWorkspace).stats().reserved_bytes};
  }

  /// Returns the cost of a step in the middle of the run.
  StepCost measure_time() {
    // Ranks wait for each other in every round, so the longest sample on any of them sets the pace.
    const auto task = shard_stand_in(run_.training.mean_longest(std::min(round_samples_, settings_.global_batch)));
    Trainer trainer(context_, *task, settings_);
    // A first step learns what to prefetch. An offloaded update runs on into the next step, so then it is timed too.
    if (strategy_.offload == Offload::kNone) {
      trainer.step(1);
    } else {
      time(trainer);
    }
    StepCost step = time(trainer);
    if (const int64_t skipped = ceil_div(run_.settings.global_batch, round_samples_) - kRounds; skipped > 0) {
      StepCost round = step;
      trainer.set_global_batch(settings_.global_batch - round_samples_);
      round.add(time(trainer), -1);
      step.add(round, static_cast<double>(skipped));
    }
    return step;
  }

 private:
  static Job open(const Run& run, const Strategy& strategy, int rank) {
    DryJob job = run.job;
    job.ranks.rank = rank;
    auto state = std::make_unique<JobState>(job, run.rates);
    state->configure(strategy.engine_options(run.options));
    return JobAccess::make(std::move(state));
  }

  /// Leaves out whole rounds, and keeps the last as it is.
  static int64_t shorten(int64_t samples, int64_t round_samples, int64_t rounds) {
    return samples - std::max<int64_t>(ceil_div(samples, round_samples) - rounds, 0) * round_samples;
  }

  std::unique_ptr<PlannableTask> shard_stand_in(int64_t length) {
    auto task = stand_in_(settings_.global_batch, length);
    freeze(task->model(), run_.options.freeze);
    task->model().shard(context_, strategy_.apply(task->model(), context_, run_.options));
    return task;
  }

  /// Times a step, with the work that the step before it left running.
  StepCost time(Trainer& trainer) {
    auto& device = dynamic_cast<DryDevice&>(JobAccess::state(job_).device());
    const int64_t before = device.network_bytes();
    device.timeline().set_recording(true);
    trainer.step(kSteps);
    device.timeline().set_recording(false);
    std::vector<TimedSpan> spans = device.timeline().collect();
    spans.insert(spans.begin(), unfinished_.begin(), unfinished_.end());
    unfinished_.clear();
    std::ranges::copy_if(spans, std::back_inserter(unfinished_),
                         [&](const TimedSpan& each) { return each.end_ns > spans.back().end_ns; });
    return {break_down_step(spans), static_cast<double>(device.network_bytes() - before)};
  }

  void validate() {
    if (run_.validation == nullptr) return;
    const int64_t micro_batch = run_.validation->micro_batch_like(run_.training, strategy_.micro_batch);
    const int64_t samples = shorten(run_.validation->samples(), run_.job.ranks.size * micro_batch, 2);
    evaluate(context_, *stand_in_(samples, run_.validation->length()), micro_batch);
  }

  const Run& run_;
  Strategy strategy_;
  int64_t round_samples_;
  Job job_;
  nn::JobContext context_;
  PlannableTask::StandIns stand_in_;
  TrainSettings settings_;
  std::vector<TimedSpan> unfinished_;  // At the end of the last step that was timed.
};

/// Where shapes vary, every rank sets aside the plan's activations and workspace, so each must do for every rank.
void widen_ranges(Plan& plan, const Plan& other) {
  plan.memory.device.activations = std::max(plan.memory.device.activations, other.memory.device.activations);
  const int64_t more = std::max<int64_t>(other.kernel_workspace_bytes - plan.kernel_workspace_bytes, 0);
  plan.kernel_workspace_bytes += more;
  plan.memory.device.workspaces += more;
}

Plan run_ranks(const Run& run, const Strategy& strategy, int64_t activation_bytes) {
  // Rank 0 has the most samples, but a rank that also gets a short micro-batch may find no place for it.
  std::set<int> others;
  const auto add_last_rank = [&](int64_t samples, int64_t micro_batch) {
    if (samples % micro_batch != 0) others.insert(static_cast<int>(samples / micro_batch % run.job.ranks.size));
  };
  add_last_rank(run.settings.global_batch, strategy.micro_batch);
  if (run.validation != nullptr) {
    add_last_rank(run.validation->samples(), run.validation->micro_batch_like(run.training, strategy.micro_batch));
  }
  others.erase(0);
  Plan plan = DryRank(run, strategy, 0).measure_memory(activation_bytes);
  for (const int rank : others) {
    Plan other = DryRank(run, strategy, rank).measure_memory(activation_bytes);
    if (other.peak_bytes() > plan.peak_bytes()) {
      std::swap(plan.memory, other.memory);
      std::swap(plan.kernel_workspace_bytes, other.kernel_workspace_bytes);
    }
    if (run.shapes_vary()) widen_ranges(plan, other);
  }
  return plan;
}

}  // namespace

void StepCost::add(const StepCost& more, double times) {
  parts.add(more.parts, times);
  network_bytes += times * more.network_bytes;
}

int64_t Run::parameters() const { return count_parameters(training.model()); }

int64_t Run::memory_limit() const {
  if (has_budget()) return options.memory_budget;
  return on_gpu() ? capacity.usable_gpu_bytes(job.ranks.size) : capacity.usable_host_bytes();
}

Plan dry_run(const Run& run, const Strategy& strategy) {
  Plan plan = run_ranks(run, strategy, 0);
  if (!run.shapes_vary()) return plan;
  // The run will then have one range for its activations, in which they lie otherwise.
  int64_t range = 0;
  while (plan.memory.device.activations > range) {
    range = plan.memory.device.activations;
    plan = run_ranks(run, strategy, range);
  }
  constexpr int64_t kSpareShare = 16;  // A batch that is a little shorter may leave other gaps.
  plan.memory.device.activations += round_up(range / kSpareShare, Pool::kAlignment);
  return plan;
}

StepCost estimate_step(const Run& run, const Strategy& strategy) { return DryRank(run, strategy, 0).measure_time(); }

}  // namespace fsdp::trainer
