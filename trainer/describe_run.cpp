#include "trainer/describe_run.h"

#include "hub/kept_files.h"
#include "hub/tokenizer_files.h"
#include "nn/module_access.h"
#include "runtime/check.h"
#include "runtime/hash.h"
#include "trainer/adaptation.h"
#include "trainer/model_card.h"

namespace fsdp::trainer {
namespace {

// Checkpoints keep these texts and compare them, so they never change.

std::string describe_rule(const UpdateRule& rule) {
  if (const auto* sgd = rule.target<Sgd>()) return sgd->momentum == 0 ? "sgd" : "sgd with momentum";
  if (rule.target<Muon>() != nullptr) return "muon";
  return rule.target<AdamW>() != nullptr ? "adamw" : rule.name();
}

std::string describe_model(const ModelFiles& files) {
  uint64_t config = 0;
  uint64_t tokenizer = 0;
  for (const auto& [name, contents] : files) {
    if (models::is_kept_file(name)) continue;
    uint64_t& hash = name == models::kConfigFile ? config : tokenizer;
    hash = derive_key(derive_key(hash, name), contents);
  }
  return fmt::format("config {:08x}, tokenizer files {:08x}", config >> 32, tokenizer >> 32);
}

std::string describe_frozen(const nn::Module& model) {
  int64_t count = 0;
  uint64_t hash = 0;
  for (const nn::Parameter& parameter : model.parameters()) {
    if (parameter.trainable() || nn::ModuleAccess::storage(parameter).base) continue;
    ++count;
    hash ^= derive_key(0, parameter.name());
  }
  return count == 0 ? "nothing" : fmt::format("{} tensors with hash {:08x}", count, hash >> 32);
}

/// Past a limit, each tensor is sampled instead of read. The files' names and places do not count.
std::string describe_weights(const models::ModelSource& source) {
  std::vector<Path> paths = source.weights;
  if (source.adapter) paths.push_back(source.adapter->folder / models::kAdapterWeightsFile);
  if (paths.empty()) return kRandomWeights;
  constexpr int64_t kMaxReadBytes = int64_t{4} << 30;
  int64_t bytes = 0;
  for (const Path& path : paths) bytes += File(path, File::Mode::kRead).size();
  uint64_t hash = 0;
  for (const Path& path : paths) {
    const File file(path, File::Mode::kRead);
    if (bytes <= kMaxReadBytes) {
      hash = derive_key(hash, checksum(file));
      continue;
    }
    const SafetensorsReader reader(path);
    for (const auto& [name, tensor] : reader.tensors()) {
      hash = derive_key(hash, fingerprint(file.map().bytes().subspan(tensor.offset_bytes, tensor.bytes())));
    }
  }
  return fmt::format("{} bytes with hash {:016x}", bytes, hash);
}

void describe_optimizer(RunState::Options& free, const TrainSettings& settings) {
  const UpdateRule& rule = settings.rule;
  const auto* muon = rule.target<Muon>();
  const AdamW* adamw = muon != nullptr ? &settings.beside_muon : rule.target<AdamW>();
  const double decay = rule.weight_decay().value_or(0);
  // A run that resumes is given --weight-decay as it was, which would make the two the same.
  if (adamw != nullptr && adamw->weight_decay != decay) {
    free["weight-decay (of muon and adamw)"] = fmt::format("{} {}", decay, adamw->weight_decay);
  } else {
    free["weight-decay"] = fmt::format("{}", decay);
  }
  if (adamw != nullptr) free["betas"] = fmt::format("{} {}", adamw->beta1, adamw->beta2);
  if (muon != nullptr) free["momentum"] = fmt::format("{}", muon->momentum);
  if (const auto* sgd = rule.target<Sgd>()) free["momentum"] = fmt::format("{}", sgd->momentum);
  if (describe_rule(rule) == rule.name()) free["optimizer (its settings)"] = rule.describe();
}

/// Adds what the bits of the result depend on in the job, so that a resumed run can tell of a change.
void describe_job(RunState::Options& free, const JobState& job, const TrainOptions& options, const Task& task,
                  const TrainSettings& settings) {
  const bool on_cpu = job.device().space() == Space::kHost;
  const int ranks = job.topology().size;
  free["device"] = on_cpu ? "cpu" : "cuda";
  free["reduce-dtype"] = to_string(options.reduce_dtype);
  free["shard-size"] =
      options.shard_size == 0 || options.shard_size == ranks ? "all" : std::to_string(options.shard_size);
  if (on_cpu) free["threads"] = std::to_string(job.threads());
  if (task.mixes_samples()) {
    free[kSamplesInPass] = std::to_string(std::min(settings.global_batch, ranks * settings.micro_batch));
  }
}

}  // namespace

RunState describe_run(const JobState& job, const TrainOptions& options, const DeclaredModel& declared, const Task& task,
                      const TrainSettings& settings, int64_t keep, const std::set<std::string>& earlier_files) {
  const auto text = [](const auto& value) { return fmt::format("{}", value); };
  RunState state = declared.describe(task);
  // A download may since have added the vocabulary in another form, which nothing reads.
  for (const char* name : models::kOtherVocabularyFiles) {
    if (!earlier_files.empty() && !earlier_files.contains(name)) state.files.erase(name);
  }
  state.fixed.insert({{"model", describe_model(state.files)},
                      {kStartingWeights, describe_weights(declared.source)},
                      {"seed", text(settings.seed)},
                      {"no-shuffle", text(!settings.shuffle)},
                      {"optimizer", describe_rule(settings.rule)},
                      {"freeze", describe_frozen(declared.model())},
                      {"lora", describe_lora(declared.model())},
                      {"quantize", is_quantized(declared.model()) ? "nf4" : "none"}});
  state.adapter = describe_adapter(declared.model(), declared.source);
  const LrSchedule& schedule = settings.schedule;
  state.free.insert({{"steps", text(settings.steps)},
                     {"global-batch", text(settings.global_batch)},
                     {"micro-batch", text(settings.micro_batch)},
                     {"param-dtype", text(options.param_dtype.value())},
                     {"lr", text(schedule.lr)},
                     {"min-lr", text(schedule.min_lr)},
                     {"warmup", text(schedule.warmup_steps)},
                     {"schedule", text(schedule.name())},
                     {"keep", text(keep)},
                     {"clip", text(settings.clip)}});
  if (schedule.kind == Schedule::kWsd) state.free["cooldown"] = text(schedule.cooldown_steps);
  if (settings.packed_parts) state.free[kPackedParts] = text(*settings.packed_parts);
  if (options.lora) state.free["lora-dropout"] = text(options.lora->dropout);
  if (options.keep_best) state.free[kKeepBest] = "true";
  describe_optimizer(state.free, settings);
  describe_job(state.free, job, options, task, settings);
  state.files = with_stop_tokens(state.files);  // The run is still identified by the files that it was given.
  add_provenance(state, declared, options, job.log());
  return state;
}

}  // namespace fsdp::trainer
