#include "trainer/commands/setup.h"

#include <fnmatch.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "platform/plugin.h"
#include "runtime/arithmetic.h"
#include "runtime/check.h"
#include "runtime/format.h"
#include "trainer/commands/default_schedule.h"
#include "trainer/machine.h"

namespace fsdp::trainer {
namespace {

PlatformOptions choose_platform(const Topology& topology, const JobOptions& options) {
  PlatformOptions platform = JobState::usual_options(topology, Logger::standard_error(topology.rank));
  platform.device = options.device;
  if (options.threads) platform.threads = *options.threads;
  platform.deterministic = options.deterministic;
  platform.communication.timeout = std::chrono::duration<double>(options.timeout_seconds);
  return platform;
}

void freeze_matches(const nn::Module& model, const std::string& pattern) {
  const auto matches = [&](const std::string& name) { return fnmatch(pattern.c_str(), name.c_str(), 0) == 0; };
  const std::vector<nn::Parameter> parameters = model.parameters();
  bool found = false;
  for (const nn::Parameter& parameter : parameters) {
    if (std::ranges::none_of(parameter.names(), matches)) continue;
    parameter.freeze();
    found = true;
  }
  require(found, "--freeze {} matches no parameter. It must match whole names, such as '{}'; * stands for any text",
          quote(pattern), parameters[parameters.size() / 2].name());
}

}  // namespace

Rank::Rank(MpiJob& job, const JobOptions& options)
    : job_(
          JobAccess::make(std::make_unique<JobState>(job, choose_platform(job.topology(), options), options.summary))) {
}

std::optional<GpuShare> Rank::least_gpu_share() const {
  if (device().space() == Space::kHost) return std::nullopt;
  std::vector<GpuInfo> gpus(host().size(), load_cuda_plugin().describe_gpu(state().topology().local_rank));
  constexpr int64_t kBytes = sizeof(GpuInfo);
  const Tensor all = Tensor::borrow(gpus.data(), host().size() * kBytes, DType::kUInt8);
  host().all_gather(all, all.slice(host().rank() * kBytes, kBytes), "the memory of each rank's GPU").wait();
  std::map<uint64_t, int64_t> users;
  for (const GpuInfo& gpu : gpus) ++users[gpu.identity];
  GpuShare least{.total_bytes = Budget::kUnlimited, .free_bytes = Budget::kUnlimited, .has_bf16 = true};
  for (const GpuInfo& gpu : gpus) {
    least.total_bytes = std::min(least.total_bytes, gpu.total_bytes / users[gpu.identity]);
    least.free_bytes = std::min(least.free_bytes, gpu.free_bytes / users[gpu.identity]);
    least.has_bf16 = least.has_bf16 && gpu.has_bf16;
  }
  return least;
}

void Rank::require_memory(int64_t bytes, std::string_view what, std::string_view remedy) const {
  const int64_t available = host_memory_bytes();
  require(bytes <= available / ranks_on_host(),
          "{} {} of host memory{}, which is more than this machine's {} can hold. {}", what, format_bytes(bytes),
          ranks_on_host() > 1 ? fmt::format(" on each of {} ranks", ranks_on_host()) : "", format_bytes(available),
          remedy);
}

DType choose_param_dtype(std::optional<DType> wanted, const std::optional<GpuShare>& gpu, const Logger& log) {
  const DType dtype = wanted.value_or(gpu && gpu->has_bf16 ? DType::kBFloat16 : DType::kFloat32);
  if (gpu && dtype == DType::kFloat32) {
    log.warn(
        fmt::format("computing in fp32, which uses no tensor cores and no fused attention, so it is several times "
                    "slower than --param-dtype {}",
                    gpu->has_bf16 ? "bf16" : "fp16"));
  }
  if (!gpu && dtype != DType::kFloat32) {
    log.info(
        fmt::format("computing in {}, which saves memory, but on most CPUs is slower than --param-dtype fp32", dtype));
  }
  return dtype;
}

int64_t count_parameters(const nn::Module& model) {
  int64_t count = 0;
  for (const nn::Parameter& parameter : model.parameters()) count += parameter.shape().numel();
  return count;
}

void freeze(const nn::Module& model, const std::vector<std::string>& patterns) {
  for (const std::string& pattern : patterns) freeze_matches(model, pattern);
  require(std::ranges::any_of(model.parameters(), [](const nn::Parameter& each) { return each.trainable(); }),
          "--freeze leaves nothing to train. Give a narrower pattern");
}

TrainSettings make_settings(const StepOptions& options, int ranks, int64_t global_batch, int64_t micro_batch) {
  global_batch = options.global_batch.value_or(global_batch);
  // The fewest rounds that keep within `micro_batch`, filled evenly.
  const int64_t rounds = ceil_div(global_batch, ranks * micro_batch);
  return {.global_batch = global_batch,
          .micro_batch = options.micro_batch.value_or(ceil_div(global_batch, ranks * rounds)),
          .rule = options.rule,
          .clip = options.clip,
          .seed = options.seed,
          .shuffle = !options.no_shuffle,
          .scale_loss = options.param_dtype == DType::kFloat16 || options.reduce_dtype == DType::kFloat16};
}

TrainSettings choose_settings(const TrainOptions& options, const models::ModelSource& source, const Task& task,
                              int ranks, int64_t steps, int64_t samples) {
  constexpr int64_t kDefaultGlobalBatch = 16;
  TrainSettings settings = make_settings(options.step, ranks, kDefaultGlobalBatch, task.usual_micro_batch());
  const int64_t samples_left = data::share_of(task.samples(), options.epochs) - samples;
  const int64_t rest = samples_left % settings.global_batch;
  settings.steps = options.steps.value_or(steps + samples_left / settings.global_batch + (rest > 0 ? 1 : 0));
  if (!options.steps && rest > 0) settings.last_batch = rest;
  require(steps <= settings.steps, "the run is at step {}, past its end. Raise --steps or --epochs", steps);
  settings.schedule = choose_schedule(options.step, starting_weights(source), settings.steps);
  return settings;
}

void warn_of_idle_ranks(int64_t global_batch, int64_t micro_batch, int ranks, const Logger& log) {
  const int64_t busy = ceil_div(global_batch, micro_batch);
  if (busy >= ranks) return;
  log.warn(fmt::format("a step has samples for only {} of the {} ranks. A --global-batch of {} would use all", busy,
                       ranks, ranks * micro_batch));
}

}  // namespace fsdp::trainer
