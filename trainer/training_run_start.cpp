// What a job does before its first step. All that can be refused is, before anything in --out changes, but for what
// finding a checkpoint takes.
#include <algorithm>

#include "fsdp/core/format.h"
#include "hub/merge.h"
#include "nn/lora.h"
#include "runtime/arithmetic.h"
#include "runtime/check.h"
#include "trainer/adaptation.h"
#include "trainer/describe_run.h"
#include "trainer/plan/start.h"
#include "trainer/settings.h"
#include "trainer/training_run.h"

namespace fsdp::trainer {
namespace {

std::string describe_parameters(const nn::Module& model) {
  int64_t frozen = 0;
  for (const nn::Parameter& parameter : model.parameters())
    frozen += parameter.trainable() ? 0 : parameter.shape().numel();
  const std::string all = format_count(static_cast<double>(count_parameters(model))) + " parameters";
  return frozen == 0 ? all : fmt::format("{} of which {} are frozen", all, format_count(static_cast<double>(frozen)));
}

std::string describe_adapters(const nn::Module& model, bool written) {
  const std::vector<nn::Linear*> layers = nn::adapted_layers(model);
  const nn::LoraOptions& options = layers.front()->adapter()->options;
  return fmt::format("LoRA of rank {} and alpha {} on {}{}{}", options.rank, options.alpha.value(),
                     counted(std::ssize(layers), "linear layer"), is_quantized(model) ? ", over a base in NF4" : "",
                     written ? "" : ". Other parameters train too, so the run writes only the merged model");
}

/// Returns the names of the model's files in the run that `folder` holds: as its checkpoint has them, or its model/.
std::set<std::string> name_earlier_files(const std::optional<RunState>& saved, const RunFolder* folder) {
  std::set<std::string> names;
  const auto add = [&](const auto& files) {
    for (const auto& file : files) names.insert(file.first);
  };
  if (saved) add(saved->files);
  if (!saved && folder != nullptr && folder->has_weights()) add(folder->record().model_files);
  return names;
}

}  // namespace

/// Returns false if the run has finished already.
bool TrainingRun::prepare() {
  require(!options_.out.empty(), "the run has no folder. Give --out");
  require(options_.trace.empty() || !RunFolder::uses(options_.out, options_.trace),
          "--trace {} is where the run writes something else. Give another name", options_.trace.string());
  std::optional<RunState> saved;
  if (options_.resume) {
    writer_.claim_folder();
    checkpoint_ = writer_.open_newest_checkpoint();
  }
  if (checkpoint_) {
    saved = RunState::read(*checkpoint_);
    steps_done_ = checkpoint_->step();
    options_.param_dtype = options_.param_dtype.value_or(saved->param_dtype);
    options_.warmup = options_.warmup.value_or(saved->warmup_steps);
    options_.keep = options_.keep.value_or(saved->keep);
    if (options_.optimizer.lr() == kAutoLr) options_.optimizer.set_lr(saved->lr);
  }
  options_.param_dtype = choose_param_dtype(options_.param_dtype, least_gpu_share(job_), job_.log());
  task_ = declared_.open_for_training(job_, options_, saved ? &*saved : nullptr);
  adapt_model(task_, options_);
  require_base_outside_run();
  if (stores_references(task_)) {
    references_.emplace(task_, saved ? saved->references : StoredReferences::Saved());
  } else {
    refer_to_base(task_.objective);
  }
  choose_settings_and_plan(saved);
  declared_.compare_sample(job_, order_samples(task_, settings_)[0]);

  const RunFolder* earlier = writer_.folder();
  if (job_.topology().rank == 0) {
    state_ = describe_run(job_, options_, declared_, task_, settings_, keep_, name_earlier_files(saved, earlier));
  }
  if (saved) state_.sampling = saved->sampling;
  if (earlier != nullptr) check_same_run(*earlier, saved);
  if (job_.engine().any_rank(earlier != nullptr && has_finished(*earlier))) {
    if (earlier != nullptr) earlier->restore_model_files(state_.files, options_.exported.dtype);
    load_finished_model();
    return false;
  }

  start_model(saved);
  job_.freeze_groups();
  job_.host().barrier("ready to train");
  if (!options_.resume) writer_.claim_folder();
  if (!options_.trace.empty()) tracer_.emplace(job_.device().timeline(), job_.host(), options_.trace);

  Recipe recipe{options_.arguments, state_.fixed, state_.free, job_.topology().size};
  // A name in the Hugging Face cache may come to mean a newer snapshot, so the folder is kept instead.
  const models::ModelSource& source = declared_.source;
  if (const Path& folder = source.adapter ? source.adapter->folder : source.folder; !folder.empty()) {
    recipe.options["--model"] = {absolute(folder.has_filename() ? folder : folder.parent_path())};
  }
  writer_.begin({&task_.model(), state_, std::move(recipe), steps_done_, settings_.steps, keep_, plan_.peak_bytes()});
  return true;
}

/// The run's merged model would replace the base that its adapter and its checkpoints need.
void TrainingRun::require_base_outside_run() const {
  require(!has_adapters(task_.model()) || declared_.source.folder.empty() ||
              !RunFolder::uses(options_.out, declared_.source.folder),
          "the base {} is where this run writes, and an adapter is of no use without its base. Choose another --out",
          declared_.source.folder.string());
}

/// Shards the model, and brings it to where the run starts or was saved.
void TrainingRun::start_model(const std::optional<RunState>& saved) {
  const bool scores = references_ && !references_->complete();
  require(!saved || !scores || writer_.folder() == nullptr || !starting_weights_are_gone(*writer_.folder()),
          "the starting weights are gone, so they cannot score other validation data as the reference. Give the data "
          "that the run had");
  declared_.require_same_on_all_ranks(job_);
  if (!saved || scores || has_adapters(task_.model())) declared_.load_weights();
  shard_model(task_, context_, plan_.strategy, options_);
  loop_.emplace(context_, task_, settings_);
  if (references_) {
    references_->compute(context_, settings_.micro_batch);
    state_.references = references_->to_save();
  }
  if (!saved) return;
  std::exchange(checkpoint_, std::nullopt)->load(job_.engine(), &job_.optimizer());
  loop_->restore(saved->position);
}

void TrainingRun::choose_settings_and_plan(const std::optional<RunState>& saved) {
  constexpr int64_t kDefaultKeep = 2;
  const int ranks = job_.topology().size;
  keep_ = options_.keep.value_or(kDefaultKeep);
  const bool first_version = saved && saved->sampling == Sampling::kVersion1;
  if (first_version) task_.objective.takes_packed = false;
  settings_ = choose_settings(options_, task_, declared_.starting_weights(), ranks, steps_done_,
                              saved ? saved->position.samples : 0);
  if (first_version) settings_.last_batch.reset();
  // The default follows the number of ranks, and the bits of the result follow it. With batch norm they follow the
  // samples of all ranks in one pass instead, which the default keeps as they were.
  const bool keeps_micro_batch = saved && !options_.micro_batch && !task_.mixes_samples();
  if (keeps_micro_batch) settings_.micro_batch = std::min(saved->micro_batch, ceil_div(settings_.global_batch, ranks));
  plan_ = start_by_plan(job_, {.options = options_,
                               .settings = settings_,
                               .task = task_,
                               .job = job_.as_dry_job(),
                               .keeps_micro_batch = keeps_micro_batch,
                               .resumes = saved.has_value()});
  set_micro_batch(settings_, options_, task_, ranks, plan_.strategy.micro_batch);
  const bool same_batches =
      keeps_micro_batch && settings_.micro_batch == saved->micro_batch && settings_.global_batch == saved->global_batch;
  if (same_batches && settings_.packed_parts && saved->packed_parts > 0) settings_.packed_parts = saved->packed_parts;
}

/// Throws if resuming would go on with, or replace the model of, a run that was made from something else.
void TrainingRun::check_same_run(const RunFolder& folder, const std::optional<RunState>& saved) {
  if (!saved && !folder.has_any_weights()) return;  // There is nothing to lose.
  const std::optional<Recipe>& recipe = folder.record().recipe;
  if (saved || recipe) {
    const RunState earlier = saved ? *saved : RunState{.fixed = recipe->fixed, .free = recipe->free};
    if (starting_weights_are_gone(folder) && earlier.fixed.contains(kStartingWeights)) {
      state_.fixed[kStartingWeights] = earlier.fixed.at(kStartingWeights);
    }
    state_.check_continues(earlier, steps_done_ < settings_.steps && !has_finished(folder), job_.log());
  }
  const Path adapter = RunFolder::adapter(options_.out);
  require(saved || (recipe && has_finished(folder)),
          "{0} holds a finished model but no checkpoint to go on from. To train it further, give --model {1} and "
          "another --out. To start again, give --overwrite in place of --resume. fsdp export {0} converts it",
          options_.out.string(), (models::Adapter::is_in(adapter) ? adapter : RunFolder::model(options_.out)).string());
}

/// Whether --model is still the run's own folder for it, but its weights were deleted, or replaced by the run itself.
bool TrainingRun::starting_weights_are_gone(const RunFolder& folder) const {
  const std::optional<Recipe>& recipe = folder.record().recipe;
  if (!recipe || !recipe->options.contains("--model")) return false;
  const auto is_source = [&](const Path& model) {
    std::error_code absent;
    return std::filesystem::equivalent(model, declared_.source.folder, absent);
  };
  return std::ranges::any_of(recipe->options.at("--model"), is_source) &&
         (declared_.source.weights.empty() || is_source(RunFolder::model(options_.out)));
}

/// A job that is queued once too often leaves the model alone.
bool TrainingRun::has_finished(const RunFolder& folder) const {
  return folder.record().model_stamp == model_stamp(settings_.steps, options_) && folder.has_weights();
}

void TrainingRun::announce() const {
  const std::string origin = steps_done_ > 0 ? fmt::format("resumed from step {}", steps_done_)
                             : declared_.starting_weights() == StartingWeights::kRandom ? "random"
                                                                                        : "loaded";
  const Logger& log = job_.log();
  const int64_t samples_at_end = loop_->position().samples +
                                 (settings_.steps - steps_done_ - 1) * settings_.global_batch +
                                 settings_.last_batch.value_or(settings_.global_batch);
  log.info(fmt::format("training {} ({}, {}) with {}", declared_.name, describe_parameters(task_.model()), origin,
                       job_.describe()));
  const std::string epochs =
      fmt::format("{:.3g}", static_cast<double>(samples_at_end) / static_cast<double>(task_.training->size()));
  log.info(fmt::format("{} of {} in {}micro-batches of {}: {} epoch{} over {}", counted(settings_.steps, "step"),
                       counted(settings_.global_batch, "sample"),
                       packs(task_.objective, *task_.training) ? "packed " : "", settings_.micro_batch, epochs,
                       epochs == "1" ? "" : "s", task_.training->describe()));
  if (has_adapters(task_.model())) log.info(describe_adapters(task_.model(), state_.adapter.has_value()));
  log.info(describe_schedule(settings_.schedule, options_, declared_.starting_weights()));
  warn_of_idle_ranks(settings_, job_.topology().size, log);
  if (settings_.schedule.warmup_steps > settings_.steps)
    log.warn("the run ends during --warmup, so it never reaches --lr");
  constexpr int64_t kFewSteps = 10;
  const bool tunes_by_default =
      declared_.starting_weights() != StartingWeights::kRandom && !options_.steps && options_.epochs == 1;
  if (tunes_by_default && settings_.steps < kFewSteps) {
    log.warn(
        fmt::format("the data makes only {}, which may harm the model more than teach it. Give more --epochs, or a "
                    "smaller --global-batch",
                    counted(settings_.steps, "step")));
  }
}

/// The program may go on to evaluate or export the model. A checkpoint has the master weights, so it is preferred,
/// unless the model may be of an earlier step.
void TrainingRun::load_finished_model() {
  const bool adapted = has_adapters(task_.model());
  if (adapted) declared_.load_weights();
  shard_model(task_, context_, plan_.strategy, options_);
  if (checkpoint_ && checkpoint_->step() == settings_.steps && !options_.keep_best) {
    checkpoint_->load(job_.engine(), nullptr);
  } else if (const Path adapter = RunFolder::adapter(options_.out);
             adapted && job_.engine().any_rank(models::Adapter::is_in(adapter))) {
    models::load_adapter_weights(task_.model(), job_.engine(), models::Adapter::open(adapter));
  } else {
    // New adapters add nothing to the merged weights.
    context_.job().import_weights(RunFolder::model(options_.out),
                                  {.strictness = adapted ? Strictness::kLenient : Strictness::kStrict});
  }
}

}  // namespace fsdp::trainer
