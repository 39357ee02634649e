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
        platform_(open(run, rank)),
        context_(*platform_.backend, *platform_.communicator, strategy.engine_options(run.options)),
        stand_in_(run.training.stand_ins()) {}

  Plan run() {
    TrainSettings settings = run_.settings;
    settings.micro_batch = strategy_.micro_batch;
    settings.global_batch = shorten(settings.global_batch, kRounds);
    settings.steps = std::max(settings.steps, kSteps);
    settings.shuffle = false;
    const auto task = stand_in_(settings.global_batch, run_.training.length());
    freeze(task->model(), run_.options.freeze);
    task->model().shard(context_, strategy_.apply(task->model(), context_, run_.options));
    Trainer trainer(context_, *task, settings);

    const int64_t steps = std::min(run_.settings.steps, kSteps);
    Breakdown last_step;
    for (int64_t step = 1; step <= steps; ++step) {
      if (step < steps) {
        trainer.step(step);
      } else {
        last_step = time(trainer, step);
      }
      if (step == steps || (run_.eval_every > 0 && step % run_.eval_every == 0)) validate();
    }
    Plan plan{strategy_, MemoryUse::of(context_.engine()),
              context_.device().pool(Use::kWorkspace).stats().reserved_bytes, last_step};
    if (const int64_t skipped = ceil_div(run_.settings.global_batch, round_samples_) - kRounds; skipped > 0) {
      Breakdown round = plan.step;
      trainer.set_global_batch(settings.global_batch - round_samples_);
      round.add(time(trainer, kSteps), -1);
      plan.step.add(round, static_cast<double>(skipped));
    }
    return plan;
  }

 private:
  static Platform open(const Run& run, int rank) {
    DryJob job = run.job;
    job.ranks.rank = rank;
    return open_dry_platform(job, run.rates);
  }

  /// Leaves out whole rounds, and keeps the last as it is.
  int64_t shorten(int64_t samples, int64_t rounds) const {
    return samples - std::max<int64_t>(ceil_div(samples, round_samples_) - rounds, 0) * round_samples_;
  }

  Breakdown time(Trainer& trainer, int64_t step) {
    Timeline& timeline = context_.device().timeline();
    timeline.set_recording(true);
    trainer.step(step);
    timeline.set_recording(false);
    return break_down_step(timeline.collect());
  }

  void validate() {
    if (run_.validation == nullptr) return;
    const auto task = stand_in_(shorten(run_.validation->samples(), 2), run_.validation->length());
    evaluate(context_, *task, strategy_.micro_batch);
  }

  const Run& run_;
  Strategy strategy_;
  int64_t round_samples_;
  Platform platform_;
  nn::ShardedContext context_;
  PlannableTask::StandIns stand_in_;
};

}  // namespace

int64_t Run::parameters() const { return count_parameters(training.model()); }

Plan dry_run(const Run& run, const Strategy& strategy) {
  // Rank 0 has the most samples, but a rank that also gets a short micro-batch may find no place for it.
  std::set<int> others;
  for (const int64_t samples : {run.settings.global_batch, run.validation ? run.validation->samples() : 0}) {
    if (samples % strategy.micro_batch != 0)
      others.insert(static_cast<int>(samples / strategy.micro_batch % run.job.ranks.size));
  }
  others.erase(0);
  Plan plan = DryRank(run, strategy, 0).run();
  for (const int rank : others) {
    const Plan other = DryRank(run, strategy, rank).run();
    if (other.peak_bytes() > plan.peak_bytes())
      plan = {strategy, other.memory, other.kernel_workspace_bytes, plan.step};
  }
  return plan;
}

}  // namespace fsdp::trainer
