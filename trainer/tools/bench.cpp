// Measures a machine: the speed of training steps, and the correctness of its kernels and collectives.
#include <algorithm>
#include <cmath>

#include "fsdp/tools.h"
#include "platform/selftest.h"
#include "runtime/check.h"
#include "trainer/adaptation.h"
#include "trainer/plan/start.h"
#include "trainer/settings.h"
#include "trainer/tools/workloads.h"
#include "trainer/tracer.h"

namespace fsdp {
namespace {

constexpr int64_t kWarmUpSteps = 2;
constexpr int64_t kMaxProfiledSteps = 50;

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

/// Returns the FLOP/s of square matmuls, on every rank at once, as in a step. They grow until one takes a while.
double measure_matmul_rate(const JobState& job, DType dtype) {
  constexpr double kLongEnoughSeconds = 0.005;
  constexpr int64_t kLargestSide = 8192;
  constexpr int kRepeats = 40;  // The best counts, since a virtual core often has only half of a real one.
  Device& device = job.device();
  job.host().barrier("the matrix rate");
  for (int64_t side = 128;; side *= 2) {
    const Tensor factor = Tensor::empty(device, {side, side}, dtype);
    const Tensor product = Tensor::empty(device, {side, side}, dtype);
    // A GPU multiplies constants faster, since they take less power.
    const Tensor noise = Tensor::empty(device, {side, side}, DType::kFloat32);
    kernels::fill_random(job.backend(), noise, 0, {kernels::Random::Distribution::kUniform, 1, 0});
    kernels::copy(job.backend(), factor, noise);
    double best_seconds = std::numeric_limits<double>::infinity();
    for (int repeat = 0; repeat < kRepeats; ++repeat) {
      const auto begin = device.compute().stamp();
      kernels::matmul(job.backend(), product, factor, factor);
      const auto end = device.compute().stamp();
      best_seconds = std::min(best_seconds, 1e-9 * static_cast<double>(end->nanoseconds() - begin->nanoseconds()));
    }
    if (best_seconds >= kLongEnoughSeconds || side == kLargestSide) return 2 * std::pow(side, 3) / best_seconds;
  }
}

void time_steps(const JobState& job, trainer::TrainingLoop& loop, BenchResult& result) {
  std::vector<double> times;
  for (int64_t number = 1; number <= kWarmUpSteps + result.steps; ++number) {
    result.last = loop.step(number);
    if (number > kWarmUpSteps) times.push_back(result.last.step_ms);
  }
  result.step_ms = median(times);
  result.activation_bytes = job.device().pool(Use::kActivations).stats().reserved_bytes;
}

/// The profile has steps of its own, since recording slows the smallest.
void profile_steps(const JobState& job, trainer::TrainingLoop& loop, const Path& trace, BenchResult& result) {
  trainer::Tracer tracer(job.device().timeline(), job.host(), trace);
  for (int64_t more = 1; more <= std::clamp<int64_t>(result.steps / 2, 1, kMaxProfiledSteps); ++more) {
    loop.step(kWarmUpSteps + result.steps + more);
    tracer.after_step();
  }
  const trainer::Profile profile = tracer.finish();
  result.time = trainer::to_step_time(profile.mean);
  result.flops = profile.mean.flops;
  result.profile = profile.describe();
}

/// Samples whose lengths vary are taken in their own order. Padding does not count.
double mean_items_per_step(const Dataset& data, int64_t global_batch, int64_t steps) {
  int64_t items = 0;
  for (int64_t i = 0; i < steps * global_batch; ++i)
    items += data.length((kWarmUpSteps * global_batch + i) % data.size());
  return static_cast<double>(items) / static_cast<double>(steps);
}

}  // namespace

BenchResult bench(Job& job, std::string_view workload_name, const Inputs& inputs, const TrainOptions& given) {
  constexpr int64_t kDefaultSteps = 10;
  const trainer::Workload& workload = trainer::find_workload(workload_name);
  require(inputs.data.empty() && inputs.val_data.empty() && given.out.empty(),
          "a benchmark reads no data and writes no run. Leave those out");
  JobState& state = JobAccess::state(job);
  TrainOptions options = trainer::accept_options(state, given);
  options.shuffle = options.shuffle && !workload.keeps_order();
  options.param_dtype = trainer::choose_param_dtype(options.param_dtype ? options.param_dtype : workload.param_dtype,
                                                    trainer::least_gpu_share(state), state.log());
  const int64_t steps = options.steps.value_or(kDefaultSteps);

  nn::JobContext context(job);
  const trainer::Task task = workload.make_task(state, inputs, options);
  trainer::adapt_model(task, options);
  trainer::TrainSettings settings =
      trainer::make_settings(options, job.size(), job.size() * workload.batch_per_rank, workload.micro_batch);
  set_length(settings, options, trainer::StartingWeights::kRandom, kWarmUpSteps + steps);
  const Strategy strategy =
      trainer::start_by_plan(state, {.options = options, .settings = settings, .task = task, .job = state.as_dry_job()})
          .strategy;
  set_micro_batch(settings, options, task, job.size(), strategy.micro_batch);
  shard_model(task, context, strategy, options);
  trainer::TrainingLoop loop(context, task, settings);

  BenchResult result{.device = state.device().name(),
                     .threads = state.threads(),
                     .steps = steps,
                     .global_batch = settings.global_batch,
                     .micro_batch = settings.micro_batch,
                     .item_noun = std::string(workload.item_noun()),
                     .items_per_step = mean_items_per_step(*task.training, settings.global_batch, steps)};
  time_steps(state, loop, result);
  profile_steps(state, loop, options.trace, result);
  state.device().budget().set_limit(Budget::kUnlimited);
  result.peak_flop_rate = measure_matmul_rate(state, *options.param_dtype);
  return result;
}

std::vector<SelftestResult> run_selftest(Job& job, int64_t rows, int repeats,
                                         const std::function<void(const SelftestResult&)>& report) {
  require(rows >= 1 && repeats >= 1, "--rows and --repeats are {} and {}. Give 1 or more", rows, repeats);
  const JobState& state = JobAccess::state(job);
  return run_selftest(state.backend(), state.communicator(), {rows, repeats, state.threads()}, report);
}

}  // namespace fsdp
