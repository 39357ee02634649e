#include "trainer/plan/dry_run.h"

#include <set>

#include "nn/lora.h"
#include "runtime/arithmetic.h"
#include "sharding/memory_use.h"
#include "trainer/plan/stand_ins.h"
#include "trainer/references.h"
#include "trainer/tracer.h"

namespace fsdp::trainer {
namespace {

/// A first step learns what to prefetch, a second does it, and a third finds the pools as all later ones do.
constexpr int64_t kSteps = 3;
/// A first, a middle and a last micro-batch. More in the middle change nothing but the time.
constexpr int64_t kRounds = 3;

/// One rank's first steps, in a dry job and with a twin of the model.
class Rehearsal {
 public:
  Rehearsal(const PlannedRun& run, const Strategy& strategy, int rank)
      : run_(run),
        strategy_(strategy),
        round_samples_(run.job.ranks.size * strategy.micro_batch),
        job_(open(run, strategy, rank)),
        device_(dynamic_cast<DryDevice&>(JobAccess::state(job_).device())),
        context_(job_),
        twin_{.objective = run.task.declare_twin(), .lone_sample_error = run.task.lone_sample_error},
        settings_(run.settings) {
    twin_.objective.count = [](const Dataset& /*data*/, int64_t /*sample*/) { return 1; };
    settings_.micro_batch = strategy.micro_batch;
    settings_.global_batch = shorten(settings_.global_batch, round_samples_, kRounds);
    settings_.steps = std::max(settings_.steps, kSteps);
    settings_.shuffle = false;
    settings_.last_batch.reset();
  }

  /// Returns the memory that the rank holds. The rank starts with one range of `activation_bytes`.
  MemoryPlan measure_memory(int64_t activation_bytes) {
    device_.pool(Use::kActivations).reserve(activation_bytes);
    TrainingLoop loop = start(Likeness::kLargest);
    if (may_add_rounds()) loop.set_global_batch(kRounds * round_samples_);
    if (!run_.resumes && stores_references(run_.task))
      evaluate(context_, twin_.objective, *twin_.training, strategy_.micro_batch);
    if (!run_.resumes) validate();
    const std::optional<int64_t>& last_batch = run_.settings.last_batch;
    const int64_t steps = std::min(run_.settings.steps, kSteps + (last_batch ? 1 : 0));
    const int64_t eval_every = run_.settings.eval_every;
    for (int64_t step = 1; step <= steps; ++step) {
      if (step == steps && last_batch) loop.set_global_batch(shorten(*last_batch, round_samples_, kRounds));
      loop.step(step);
      if (step == steps || (eval_every > 0 && step % eval_every == 0)) validate();
    }
    return {strategy_, memory_use_of(nn::engine_of(context_)), device_.pool(Use::kWorkspace).stats().reserved_bytes};
  }

  /// Returns the cost of a step in the middle of the run.
  StepCost measure_time() {
    TrainingLoop loop = start(Likeness::kTypical);
    // A first step learns what to prefetch. An offloaded update runs on into the next step, so then it is timed too.
    if (strategy_.offload == Offload::kNone) {
      loop.step(1);
    } else {
      time(loop);
    }
    StepCost step = time(loop);
    if (const int64_t skipped = ceil_div(run_.settings.global_batch, round_samples_) - kRounds; skipped > 0) {
      StepCost round = step;
      loop.set_global_batch(settings_.global_batch - round_samples_);
      round.add(time(loop), -1);
      step.add(round, static_cast<double>(skipped));
    }
    return step;
  }

 private:
  static Job open(const PlannedRun& run, const Strategy& strategy, int rank) {
    DryJob job = run.job;
    job.ranks.rank = rank;
    auto state = std::make_unique<JobState>(job, run.rates);
    state->configure(engine_options(strategy, run.options));
    return JobAccess::make(std::move(state));
  }

  /// Leaves out whole rounds, and keeps the last as it is.
  static int64_t shorten(int64_t samples, int64_t round_samples, int64_t rounds) {
    return samples - std::max<int64_t>(ceil_div(samples, round_samples) - rounds, 0) * round_samples;
  }

  /// Whether a step of long samples may take more packed micro-batches than usual, whose gradients then accumulate.
  /// So may a run that keeps their number from a job on other ranks.
  bool may_add_rounds() const {
    const Dataset& data = *run_.task.training;
    const int64_t rows = std::min(strategy_.micro_batch, settings_.global_batch);
    if (!packs(run_.task.objective, data)) return false;
    return run_.keeps_micro_batch || Lengths(data).capacity(strategy_.micro_batch) < rows * data.max_length();
  }

  TrainingLoop start(Likeness likeness) {
    twin_.training = make_stand_ins(run_.task.objective, *run_.task.training, likeness,
                                    {settings_.global_batch, strategy_.micro_batch, round_samples_});
    nn::copy_adaptation(run_.task.model(), twin_.model());
    stores_references(run_.task) ? refer_to_stand_ins(twin_.objective) : refer_to_base(twin_.objective);
    shard_model(twin_, context_, strategy_, run_.options);
    return {context_, twin_, settings_};
  }

  /// Times a step, with the work that the step before it left running.
  StepCost time(TrainingLoop& loop) {
    const int64_t before = device_.network_bytes();
    device_.timeline().set_recording(true);
    loop.step(kSteps);
    device_.timeline().set_recording(false);
    std::vector<TimedSpan> spans = device_.timeline().collect();
    spans.insert(spans.begin(), unfinished_.begin(), unfinished_.end());
    unfinished_.clear();
    std::ranges::copy_if(spans, std::back_inserter(unfinished_),
                         [&](const TimedSpan& each) { return each.end_ns > spans.back().end_ns; });
    return {break_down_step(spans), static_cast<double>(device_.network_bytes() - before)};
  }

  void validate() {
    const Dataset* data = run_.task.validation.get();
    if (data == nullptr) return;
    const int64_t micro_batch = run_.task.micro_batch_to_validate(*data, strategy_.micro_batch);
    const int64_t round_samples = run_.job.ranks.size * micro_batch;
    const StandInSizes sizes{shorten(data->size(), round_samples, 2), micro_batch, round_samples};
    evaluate(context_, twin_.objective, *make_stand_ins(run_.task.objective, *data, Likeness::kLargest, sizes),
             micro_batch);
  }

  const PlannedRun& run_;
  Strategy strategy_;
  int64_t round_samples_;
  Job job_;
  DryDevice& device_;
  nn::JobContext context_;
  Task twin_;
  TrainSettings settings_;
  std::vector<TimedSpan> unfinished_;  // At the end of the last step that was timed.
};

/// Where shapes vary, every rank sets aside the plan's activations and workspace, so each must do for every rank.
void widen_ranges(MemoryPlan& plan, const MemoryPlan& other) {
  plan.memory.device.activations = std::max(plan.memory.device.activations, other.memory.device.activations);
  const int64_t more = std::max<int64_t>(other.kernel_workspace_bytes - plan.kernel_workspace_bytes, 0);
  plan.kernel_workspace_bytes += more;
  plan.memory.device.workspaces += more;
}

MemoryPlan run_ranks(const PlannedRun& run, const Strategy& strategy, int64_t activation_bytes) {
  // Rank 0 has the most samples, but a rank that also gets a short micro-batch may find no place for it.
  std::set<int> others;
  const auto add_last_rank = [&](int64_t samples, int64_t micro_batch) {
    if (samples % micro_batch != 0) others.insert(static_cast<int>(samples / micro_batch % run.job.ranks.size));
  };
  add_last_rank(run.settings.global_batch, strategy.micro_batch);
  if (const Dataset* data = run.task.validation.get()) {
    add_last_rank(data->size(), run.task.micro_batch_to_validate(*data, strategy.micro_batch));
  }
  others.erase(0);
  MemoryPlan plan = Rehearsal(run, strategy, 0).measure_memory(activation_bytes);
  for (const int rank : others) {
    MemoryPlan other = Rehearsal(run, strategy, rank).measure_memory(activation_bytes);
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

int64_t PlannedRun::memory_limit() const {
  if (has_budget()) return options.memory_budget;
  return on_gpu() ? capacity.usable_gpu_bytes(job.ranks.size) : capacity.usable_host_bytes();
}

MemoryPlan dry_run(const PlannedRun& run, const Strategy& strategy) {
  MemoryPlan plan = run_ranks(run, strategy, 0);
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

StepCost estimate_step(const PlannedRun& run, const Strategy& strategy) {
  return Rehearsal(run, strategy, 0).measure_time();
}

}  // namespace fsdp::trainer
