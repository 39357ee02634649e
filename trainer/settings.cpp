#include "trainer/settings.h"

#include <cmath>

#include "collectives/agreement.h"
#include "runtime/arithmetic.h"
#include "runtime/check.h"
#include "trainer/adaptation.h"

namespace fsdp::trainer {
namespace {

/// Checks each number against its least value, and lists them all for the ranks to compare.
class OptionList {
 public:
  template <class Number>
  void add(std::string_view name, Number value, double least) {
    const auto number = static_cast<double>(value);
    require(std::isfinite(number) && number >= least, "--{} is {}. Give {} or more", name, number, least);
    text += fmt::format(" --{} {}", name, number);
  }

  template <class Number>
  void add(std::string_view name, const std::optional<Number>& value, double least) {
    if (value) add(name, *value, least);
  }

  /// Shares that differ give other steps in a long enough run.
  void add(std::string_view name, const std::optional<StepCount>& count, double least) {
    constexpr int64_t kLongRun = 1'000'000'000;
    if (count) add(name, count->of(kLongRun), least);
  }

  std::string text;
};

/// What is not listed here, such as the dtypes and the frozen parameters, the engine compares by itself.
std::string check_and_list(const TrainOptions& options) {
  constexpr double kLeastEpochs = 1e-12;
  require(!options.resume || !options.overwrite, "--resume and --overwrite contradict each other. Give one of them");
  require(!options.steps || options.epochs == 1, "--steps and --epochs contradict each other. Give one of them");
  require(is_compute_type(options.exported.dtype), "weights cannot be exported as {}. Give fp32, bf16 or fp16",
          options.exported.dtype);
  OptionList list;
  list.add("resume", options.resume, 0);
  list.add("steps", options.steps, 1);
  list.add("epochs", options.epochs, kLeastEpochs);
  list.add("global-batch", options.global_batch, 1);
  list.add("micro-batch", options.micro_batch, 1);
  list.add("shuffle", options.shuffle, 0);
  list.add("schedule", options.schedule, 0);
  list.add("warmup", options.warmup, 0);
  list.add("cooldown", options.cooldown, 0);
  list.add("min-lr", options.min_lr, 0);
  list.add("clip", options.clip, 0);
  list.add("shard-size", options.shard_size, 0);
  list.add("prefetch", options.prefetch, 0);
  list.add("no-shared-shards", !options.shared_shards, 0);
  list.add("memory-budget", options.memory_budget, 0);
  list.add("eval-every", options.eval_every, 0);
  list.add("save-every", options.save_every, 0);
  list.add("save-interval", options.save_interval, 0);
  list.add("keep", options.keep, 0);
  list.add("keep-best", options.keep_best, 0);
  list.add("stop-after", options.stop_after, 1);
  list.add("max-file-size", options.exported.max_file_bytes, 1);
  if (options.lora)
    list.text += fmt::format(" --lora {} at a scale of {} with dropout {}", options.lora->rank, options.lora->scale(),
                             options.lora->dropout);
  if (options.optimizer.target<Muon>() != nullptr) list.text += " beside " + UpdateRule(options.beside_muon).describe();
  return options.optimizer.describe() + list.text;
}

/// Takes the job's value of an option, unless that is the default, which is `unset`.
template <class Value, class Option>
void adopt(std::string_view name, const Value& in_job, const Value& unset, Option& option) {
  if (in_job == unset) return;
  require(option == Option() || option == in_job, "the job and the trainer were given different values of {}. Give one",
          name);
  option = in_job;
}

}  // namespace

TrainOptions accept_options(JobState& job, TrainOptions options) {
  const EngineOptions& engine = job.engine_options();
  const EngineOptions usual;
  adopt("the seed", engine.seed, usual.seed, options.seed);
  adopt("the shard size", engine.shard_size, usual.shard_size, options.shard_size);
  adopt("prefetch", engine.prefetch, usual.prefetch, options.prefetch);
  adopt("offload", engine.offload.to, usual.offload.to, options.offload);
  adopt("the folder for offload", Path(engine.offload.folder), Path(), options.offload_dir);
  adopt("the memory budget", job.device().budget().limit(), Budget::kUnlimited, options.memory_budget);
  require(engine.bucket_cap_bytes == usual.bucket_cap_bytes && engine.alignment == usual.alignment,
          "the trainer plans with the default bucket cap and alignment. Leave those out of the job's options");
  require(!job.device().dry(), "the trainer needs a real job. To plan for other machines, call Trainer::plan");
  require_agreement(job.host(), "the trainer's options", check_and_list(options));
  return options;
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

TrainSettings make_settings(const TrainOptions& options, int ranks, int64_t global_batch, int64_t micro_batch) {
  global_batch = options.global_batch.value_or(global_batch);
  // These are the fewest rounds that keep within `micro_batch`, and they are filled evenly.
  const int64_t rounds = ceil_div(global_batch, ranks * micro_batch);
  return {.global_batch = global_batch,
          .micro_batch = options.micro_batch.value_or(ceil_div(global_batch, ranks * rounds)),
          .rule = options.optimizer,
          .beside_muon = options.beside_muon,
          .clip = options.clip,
          .seed = options.seed,
          .shuffle = options.shuffle,
          .scale_loss = options.param_dtype == DType::kFloat16 || options.reduce_dtype == DType::kFloat16};
}

void set_length(TrainSettings& settings, const TrainOptions& options, StartingWeights weights, int64_t steps,
                Method method) {
  settings.steps = steps;
  settings.schedule = choose_schedule(options, weights, method, steps);
  settings.rule.set_lr(settings.schedule.lr);
  settings.beside_muon.lr = settings.schedule.lr;
}

TrainSettings choose_settings(const TrainOptions& options, const Task& task, StartingWeights weights, int ranks,
                              int64_t steps, int64_t samples) {
  constexpr int64_t kDefaultGlobalBatch = 16;
  require(task.training->size() > 0, "the dataset has no samples. Give it some");
  require((options.eval_every == 0 && !options.keep_best) || task.validation,
          "--{} has no data to validate on. Add --val-data or --val-fraction",
          options.keep_best ? "keep-best" : "eval-every");
  TrainSettings settings =
      make_settings(options, ranks, kDefaultGlobalBatch, usual_micro_batch(task.objective, *task.training));
  const int64_t samples_left = data::share_of(task.training->size(), options.epochs) - samples;
  const int64_t rest = samples_left % settings.global_batch;
  const int64_t length = options.steps.value_or(steps + samples_left / settings.global_batch + (rest > 0 ? 1 : 0));
  if (!options.steps && rest > 0) settings.last_batch = rest;
  require(steps <= length, "the run is at step {}, past its end. Raise --steps or --epochs", steps);
  set_length(settings, options, weights, length, {has_adapters(task.model()), static_cast<bool>(task.objective.score)});
  constexpr int64_t kValidationsForBest = 10;
  settings.eval_every =
      options.keep_best && options.eval_every == 0 ? ceil_div(length, kValidationsForBest) : options.eval_every;
  return settings;
}

void set_micro_batch(TrainSettings& settings, const TrainOptions& options, const Task& task, int ranks,
                     int64_t micro_batch) {
  settings.micro_batch = micro_batch;
  if (!packs(task.objective, *task.training)) return;
  const int64_t parts = ceil_div(settings.global_batch, micro_batch);
  settings.packed_parts =
      options.micro_batch ? parts : std::min<int64_t>(round_up(parts, ranks), settings.global_batch);
}

void warn_of_idle_ranks(const TrainSettings& settings, int ranks, const Logger& log) {
  const int64_t busy = settings.packed_parts.value_or(ceil_div(settings.global_batch, settings.micro_batch));
  if (busy >= ranks) return;
  log.warn(fmt::format("a step has samples for only {} of the {} ranks. A --global-batch of {} would use all", busy,
                       ranks, ranks * settings.micro_batch));
}

}  // namespace fsdp::trainer
