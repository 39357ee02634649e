#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <cmath>

#include "runtime/check.h"
#include "runtime/format.h"
#include "trainer/commands/default_schedule.h"
#include "trainer/commands/workloads.h"
#include "trainer/plan/start.h"
#include "trainer/tracer.h"

namespace fsdp::trainer {
namespace {

constexpr int64_t kWarmUpSteps = 2;
constexpr int64_t kMaxProfiledSteps = 50;

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

/// FLOP/s in square matrix products, on every rank at once, as in a step. They grow until one takes a while.
double measure_matrix_rate(const Rank& rank, DType dtype) {
  constexpr double kLongEnoughSeconds = 0.005;
  constexpr int64_t kLargestSide = 8192;
  constexpr int kRepeats = 40;  // The best counts, since a virtual core often has only half of a real one.
  Device& device = rank.device();
  rank.host().barrier("the matrix rate");
  for (int64_t side = 128;; side *= 2) {
    const Tensor factor = Tensor::empty(device, {side, side}, dtype);
    const Tensor product = Tensor::empty(device, {side, side}, dtype);
    // A GPU multiplies constants faster, since they take less power.
    const Tensor noise = Tensor::empty(device, {side, side}, DType::kFloat32);
    kernels::fill_random(rank.backend(), noise, 0, {kernels::Random::Distribution::kUniform, 1, 0});
    kernels::copy(rank.backend(), factor, noise);
    double best_seconds = std::numeric_limits<double>::infinity();
    for (int repeat = 0; repeat < kRepeats; ++repeat) {
      const auto begin = device.compute().stamp();
      kernels::matmul(rank.backend(), product, factor, factor);
      const auto end = device.compute().stamp();
      best_seconds = std::min(best_seconds, 1e-9 * static_cast<double>(end->nanoseconds() - begin->nanoseconds()));
    }
    if (best_seconds >= kLongEnoughSeconds || side == kLargestSide) return 2 * std::pow(side, 3) / best_seconds;
  }
}

struct Figures {
  int64_t global_batch = 0;
  int64_t micro_batch = 0;
  double items_per_step = 0;  // The mean of the timed steps.
  double step_ms = 0;
  StepMetrics last;
  int64_t activation_bytes = 0;
  Profile profile;
  double matrix_rate = 0;
};

Figures measure(Rank& rank, Trainer& trainer, const StepOptions& options, int64_t last_step) {
  Figures figures;
  std::vector<double> times;
  for (int64_t number = 1; number <= last_step; ++number) {
    figures.last = trainer.step(number);
    if (number > kWarmUpSteps) times.push_back(figures.last.step_ms);
  }
  figures.step_ms = median(times);
  figures.activation_bytes = rank.device().pool(Use::kActivations).stats().reserved_bytes;

  // In steps of their own, since recording slows the smallest.
  Tracer tracer(rank.device().timeline(), rank.host(), options.trace);
  for (int64_t more = 1; more <= std::clamp<int64_t>(std::ssize(times) / 2, 1, kMaxProfiledSteps); ++more) {
    trainer.step(last_step + more);
    tracer.after_step();
  }
  figures.profile = tracer.finish();
  rank.device().budget().set_limit(Budget::kUnlimited);
  figures.matrix_rate = measure_matrix_rate(rank, options.compute_dtype());
  return figures;
}

double items_per_second(const Figures& figures) { return figures.items_per_step / figures.step_ms * 1e3; }

/// The share of a step that its products would take at the machine's rate.
double matrix_share(const Figures& figures) {
  return figures.profile.mean.flops / figures.matrix_rate / figures.step_ms * 1e3;
}

std::string as_json(const Workload& workload, const Rank& rank, int64_t steps, const Figures& figures) {
  const Breakdown& mean = figures.profile.mean;
  const auto rounded = [](double value) { return std::round(value * 1e3) / 1e3; };
  const auto ms = [&](double seconds) { return rounded(seconds * 1e3); };
  const nlohmann::ordered_json json{{"workload", workload.name},
                                    {"device", rank.device().name()},
                                    {"ranks", rank.host().size()},
                                    {"threads", rank.threads()},
                                    {"steps", steps},
                                    {"global_batch", figures.global_batch},
                                    {"micro_batch", figures.micro_batch},
                                    {"items_per_step", rounded(figures.items_per_step)},
                                    {"step_ms", rounded(figures.step_ms)},
                                    {"items_per_s", rounded(items_per_second(figures))},
                                    {"peak_bytes", figures.last.peak_bytes},
                                    {"activation_bytes", figures.activation_bytes},
                                    {"loss", figures.last.loss},
                                    {"products_ms", ms(mean[Activity::kMatmul])},
                                    {"other_kernels_ms", ms(mean[Activity::kKernels])},
                                    {"exposed_communication_ms", ms(mean[Activity::kCommunication])},
                                    {"optimizer_ms", ms(mean[Activity::kOptimizer])},
                                    {"data_wait_ms", ms(mean[Activity::kData])},
                                    {"exposed_offload_ms", ms(mean.offload())},
                                    {"other_ms", ms(mean.other())},
                                    {"matrix_gflops", rounded(figures.matrix_rate / 1e9)},
                                    {"matrix_share", rounded(matrix_share(figures))}};
  std::string text;
  for (const auto& [key, value] : json.items())
    text += fmt::format(R"({}"{}": {})", text.empty() ? "{" : ", ", key, value.dump());
  return text + "}\n";
}

std::string as_text(const Workload& workload, const Rank& rank, int64_t steps, const Figures& figures) {
  std::string text = fmt::format("{} with {}: {:.2f} ms a step (median of {}), {} {}/s, {} per rank\n", workload.name,
                                 rank.describe(), figures.step_ms, steps, format_count(items_per_second(figures)),
                                 workload.item_noun(), format_bytes(figures.last.peak_bytes));
  for (const std::string& line : figures.profile.describe()) text += fmt::format("  {}\n", line);
  const Breakdown& mean = figures.profile.mean;
  return text + fmt::format(
                    "  products take {} at {:.0f} GFLOP/s. The whole step runs at {:.0f}% of the {:.0f} GFLOP/s of "
                    "large matrices\n",
                    format_seconds(mean[Activity::kMatmul]), mean.flops / mean[Activity::kMatmul] / 1e9,
                    100 * matrix_share(figures), figures.matrix_rate / 1e9);
}

}  // namespace

void run(const BenchOptions& options, MpiJob& job) {
  const Workload& workload = find_workload(options.workload);
  StepOptions step = options.step;
  if (!step.param_dtype) step.param_dtype = workload.param_dtype;
  step.no_shuffle = step.no_shuffle || workload.keeps_order();

  Rank rank(job, options.job);
  step.param_dtype = choose_param_dtype(step.param_dtype, rank.least_gpu_share(), rank.log());
  const int ranks = rank.host().size();
  const std::unique_ptr<PlannableTask> task = workload.make_task(options.model, step, rank);
  TrainSettings settings = make_settings(step, ranks, ranks * workload.batch_per_rank, workload.micro_batch);
  settings.steps = kWarmUpSteps + options.steps;
  settings.schedule = choose_schedule(step, StartingWeights::kRandom, settings.steps);
  const Strategy strategy =
      start_by_plan(rank, {.options = step, .settings = settings, .training = *task, .job = rank.as_dry_job()})
          .strategy;
  settings.micro_batch = strategy.micro_batch;
  task->model().shard(rank.context(), strategy.apply(task->model(), rank.context(), step));

  Trainer trainer(rank.context(), *task, settings);
  Figures figures = measure(rank, trainer, step, settings.steps);
  figures.global_batch = settings.global_batch;
  figures.micro_batch = settings.micro_batch;
  const int64_t items =
      workload.count_items(*task, kWarmUpSteps * settings.global_batch, options.steps * settings.global_batch);
  figures.items_per_step = static_cast<double>(items) / static_cast<double>(options.steps);
  print(job, (options.json ? as_json : as_text)(workload, rank, options.steps, figures));
}

}  // namespace fsdp::trainer
