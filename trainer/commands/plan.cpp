#include "runtime/check.h"
#include "trainer/commands/commands.h"
#include "trainer/commands/declared_model.h"
#include "trainer/plan/budget.h"
#include "trainer/plan/report.h"

namespace fsdp::trainer {

void run(const PlanOptions& options, MpiJob& job) {
  constexpr int64_t kBlankSamples = int64_t{1} << 32;  // Enough for any number of steps.
  const TrainOptions& train = options.train;
  // This process reads the files. It needs a GPU only to find out whether train would take one.
  JobOptions here = train.job;
  here.threads.reset();
  if (here.device == DeviceChoice::kCuda) here.device = DeviceChoice::kCpu;
  const Rank rank(job, here);
  const Space space = train.job.device == DeviceChoice::kCuda ? Space::kDevice : rank.device().space();
  const int ranks = options.ranks.value_or(rank.host().size());

  require(!train.data.empty() || (train.val_data.empty() && train.val_fraction == 0),
          "validation can be planned only with the data. Add --data, or leave it out");
  const auto declared = DeclaredModel::find(train.model, rank.log(), train.step.dropout);
  const Tasks tasks = train.data.empty() ? Tasks{declared->open_blank(train.step, kBlankSamples)}
                                         : declared->open_for_training(train, rank, nullptr);
  tasks.check(train);
  Run run{.options = train.step,
          .settings = choose_settings(train, *tasks.training, ranks),
          .training = *tasks.training,
          .validation = tasks.validation.get(),
          .eval_every = train.eval_every,
          .job = DryJob::on(space, ranks, options.hosts, train.job.threads, train.job.deterministic)};
  const Strategy strategy = make_plan(run).strategy;
  warn_of_idle_ranks(run.settings.global_batch, strategy.micro_batch, ranks, rank.log());

  // The rates that are given are for the estimate alone: train would choose by the usual ones.
  if (options.teraflops) run.rates.flops = *options.teraflops * 1e12;
  if (options.link_rate > 0)
    (options.hosts > 1 ? run.rates.network_bytes : run.rates.link_bytes) = static_cast<double>(options.link_rate);
  const bool timed = options.teraflops || options.link_rate > 0;
  const Plan plan = dry_run(run, strategy);
  print(job, options.json ? plan_as_json(run, plan, timed) : plan_as_text(run, plan, train.model, timed));
}

}  // namespace fsdp::trainer
