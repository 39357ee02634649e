#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <cmath>

#include "runtime/check.h"
#include "runtime/format.h"
#include "runtime/hash.h"
#include "trainer/commands/image_model.h"
#include "trainer/commands/text_model.h"
#include "trainer/plan/start.h"
#include "trainer/tracer.h"

namespace fsdp::trainer {
namespace {

struct Workload {
  std::string_view name;  // Of the preset too, if there is one.
  std::unique_ptr<PlannableTask> (*make_task)(const Workload&, const StepOptions&, const Rank&);
  const char* items;
  int64_t batch_per_rank;
  int64_t size;  // Tokens in a sample, or an image's side.
  DType param_dtype = DType::kFloat32;
};

constexpr int64_t kWarmUpSteps = 2;
constexpr int64_t kMaxProfiledSteps = 50;
constexpr int64_t kSamples = 1024;

std::unique_ptr<PlannableTask> make_mlp_task(const Workload& workload, const StepOptions& options,
                                             const Rank& /*rank*/) {
  refuse_image_options(options.images, workload.name);
  require(!options.seq_len && !options.dropout,
          "mlp has no sequences and no dropout. Leave out --seq-len and --dropout");
  const models::MlpOptions shape;
  return std::make_unique<RandomRegressionTask>(nn::make<models::Mlp>(shape), shape,
                                                options.param_dtype.value_or(DType::kFloat32), kSamples, options.seed);
}

std::unique_ptr<PlannableTask> make_language_task(const Workload& workload, const StepOptions& options,
                                                  const Rank& rank) {
  refuse_image_options(options.images, workload.name);
  const TextModel declared(models::ModelSource::preset(workload.name), rank.log(), options.dropout);
  const int64_t length = options.seq_len.value_or(workload.size);
  std::vector<int32_t> tokens(kSamples * std::min(length, declared.model->context()) + 1);
  for (size_t i = 0; i < tokens.size(); ++i) {
    tokens[i] = static_cast<int32_t>(derive_key(options.seed, i) % declared.model->vocabulary());
  }
  return std::make_unique<NextTokenTask>(declared.model, TokenStream(std::move(tokens), "random data"), length);
}

std::unique_ptr<PlannableTask> make_image_task(const Workload& workload, const StepOptions& options, const Rank& rank) {
  constexpr int32_t kClasses = 10;
  constexpr int64_t kDistinctImages = 64;
  const int64_t side = options.images.size.value_or(workload.size);
  const ImageShape shape{side, side, 3};
  std::vector<uint64_t> noise(kDistinctImages * shape.numel() / sizeof(uint64_t));
  for (size_t i = 0; i < noise.size(); ++i) noise[i] = derive_key(options.seed, i);
  ImageSet images{.name = "random data", .store = make_packed_store(shape, SharedBytes::adopt(std::move(noise)))};
  for (int32_t label = 0; label < kClasses; ++label) images.classes.push_back(std::to_string(label));
  for (int32_t i = 0; i < kSamples; ++i) images.entries.push_back({i % kDistinctImages, i % kClasses});

  return ImageModel(models::ModelSource::preset(workload.name)).train_on(std::move(images), options, rank);
}

constexpr std::array<Workload, 7> kWorkloads{{{"mlp", make_mlp_task, "samples", 32, 0},
                                              {"gpt-nano", make_language_task, "tokens", 6, 64},
                                              {"gpt-mini", make_language_task, "tokens", 4, 256},
                                              {"gpt2", make_language_task, "tokens", 4, 64},
                                              {"gpt2-gpu", make_language_task, "tokens", 32, 1024, DType::kBFloat16},
                                              {"gpt2-xl-gpu", make_language_task, "tokens", 8, 1024, DType::kBFloat16},
                                              {"resnet18", make_image_task, "images", 16, 64}}};

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

/// FLOP/s in square matrix products, on every rank at once, as in a step. They grow until one takes a while.
double measure_matrix_rate(const Rank& rank, DType dtype) {
  constexpr double kLongEnoughSeconds = 0.005;
  constexpr int64_t kLargestSide = 8192;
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
    for (int repeat = 0; repeat < 5; ++repeat) {
      const auto begin = device.compute().stamp();
      kernels::matmul(rank.backend(), product, factor, factor);
      const auto end = device.compute().stamp();
      best_seconds = std::min(best_seconds, 1e-9 * static_cast<double>(end->nanoseconds() - begin->nanoseconds()));
    }
    if (best_seconds >= kLongEnoughSeconds || side == kLargestSide) return 2 * std::pow(side, 3) / best_seconds;
  }
}

struct Figures {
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
  for (int64_t step = 0; step < std::clamp<int64_t>(std::ssize(times) / 2, 1, kMaxProfiledSteps); ++step) {
    trainer.step(last_step);
    tracer.after_step();
  }
  figures.profile = tracer.finish();
  rank.device().budget().set_limit(Budget::kUnlimited);
  figures.matrix_rate = measure_matrix_rate(rank, options.param_dtype.value_or(DType::kFloat32));
  return figures;
}

/// The share of a step that its products would take at the machine's rate.
double matrix_share(const Figures& figures) {
  return figures.profile.mean.flops / figures.matrix_rate / figures.step_ms * 1e3;
}

std::string as_json(const Workload& workload, const Rank& rank, int64_t steps, const Figures& figures, double rate) {
  const Breakdown& mean = figures.profile.mean;
  const auto rounded = [](double value) { return std::round(value * 1e3) / 1e3; };
  const auto ms = [&](double seconds) { return rounded(seconds * 1e3); };
  const nlohmann::ordered_json json{{"workload", workload.name},
                                    {"device", rank.device().name()},
                                    {"ranks", rank.host().size()},
                                    {"threads", rank.threads()},
                                    {"steps", steps},
                                    {"step_ms", rounded(figures.step_ms)},
                                    {"items_per_s", rounded(rate)},
                                    {"peak_bytes", figures.last.peak_bytes},
                                    {"activation_bytes", figures.activation_bytes},
                                    {"loss", figures.last.loss},
                                    {"products_ms", ms(mean[Activity::kProducts])},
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

std::string as_text(const Workload& workload, const Rank& rank, int64_t steps, const Figures& figures, double rate) {
  std::string text =
      fmt::format("{} with {}: {:.2f} ms a step (median of {}), {} {}/s, {} per rank\n", workload.name, rank.describe(),
                  figures.step_ms, steps, format_count(rate), workload.items, format_bytes(figures.last.peak_bytes));
  for (const std::string& line : figures.profile.describe()) text += fmt::format("  {}\n", line);
  const Breakdown& mean = figures.profile.mean;
  return text + fmt::format(
                    "  products take {} at {:.0f} GFLOP/s. The whole step runs at {:.0f}% of the {:.0f} GFLOP/s of "
                    "large matrices\n",
                    format_seconds(mean[Activity::kProducts]), mean.flops / mean[Activity::kProducts] / 1e9,
                    100 * matrix_share(figures), figures.matrix_rate / 1e9);
}

}  // namespace

std::vector<std::string_view> workload_names() {
  std::vector<std::string_view> names(kWorkloads.size());
  std::ranges::transform(kWorkloads, names.begin(), &Workload::name);
  return names;
}

void run(const BenchOptions& options, MpiJob& job) {
  const auto* workload = std::ranges::find(kWorkloads, options.workload, &Workload::name);
  if (workload == kWorkloads.end()) {
    fail("there is no workload {}. Choose from {}", quote(options.workload), format_list(workload_names()));
  }
  StepOptions step = options.step;
  step.param_dtype = step.param_dtype.value_or(workload->param_dtype);

  Rank rank(job, options.job);
  const int ranks = rank.host().size();
  const std::unique_ptr<PlannableTask> task = workload->make_task(*workload, step, rank);
  TrainSettings settings = make_settings(step, ranks, ranks * workload->batch_per_rank, workload->batch_per_rank);
  settings.steps = kWarmUpSteps + options.steps;
  const Strategy strategy =
      start_by_plan(rank, {.options = step, .settings = settings, .training = *task, .job = rank.as_dry_job()})
          .strategy;
  settings.micro_batch = strategy.micro_batch;
  task->model().shard(rank.context(), strategy.apply(task->model(), rank.context(), step));

  Trainer trainer(rank.context(), *task, settings);
  const Figures figures = measure(rank, trainer, step, settings.steps);
  const double rate = static_cast<double>(settings.global_batch * task->length()) / figures.step_ms * 1000;
  print(job, (options.json ? as_json : as_text)(*workload, rank, options.steps, figures, rate));
}

}  // namespace fsdp::trainer
