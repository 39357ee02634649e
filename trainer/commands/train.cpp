#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <csignal>

#include "collectives/agreement.h"
#include "runtime/arithmetic.h"
#include "runtime/check.h"
#include "runtime/format.h"
#include "sharding/checkpoint/checkpoint_writer.h"
#include "sharding/checkpoint/shared_folder.h"
#include "trainer/buffer_backup.h"
#include "trainer/commands/default_schedule.h"
#include "trainer/commands/describe_run.h"
#include "trainer/commands/resumed_options.h"
#include "trainer/commands/signals.h"
#include "trainer/machine.h"
#include "trainer/plan/start.h"
#include "trainer/progress.h"
#include "trainer/run_folder.h"
#include "trainer/tracer.h"

namespace fsdp::trainer {
namespace {

constexpr int64_t kDefaultKeep = 2;
constexpr double kDefaultSaveSeconds = 30 * 60;

/// What files with these arrays take on a disk, with floating values as `dtype`, and with the model's other `files`.
int64_t bytes_on_disk(const std::vector<Slot>& slots, DType dtype, const ModelFiles& files) {
  constexpr int64_t kEntryBytes = 512;      // An array is listed in a header, and in a manifest or an index.
  constexpr int64_t kBlockBytes = 4 << 10;  // A file takes whole blocks.
  int64_t bytes = 4 * kBlockBytes;          // The run's record is written again too.
  for (const Slot& slot : slots) {
    bytes += slot.shape.numel() * size_of(slot.dtype == DType::kFloat32 ? dtype : slot.dtype) + kEntryBytes;
  }
  for (const auto& [name, contents] : files) bytes += round_up(std::ssize(contents), kBlockBytes);
  return bytes;
}

/// `samples` is how many the run will have taken at its end.
void announce(const TrainOptions& options, const DeclaredModel& declared, std::string_view origin, const Task& task,
              const TrainSettings& settings, int64_t samples, const Rank& rank) {
  rank.log().info(fmt::format("training {} ({} parameters, {}) with {}", options.model,
                              format_count(static_cast<double>(count_parameters(declared.stack()))), origin,
                              rank.describe()));
  rank.log().info(fmt::format("{} of {} in micro-batches of {}: {:.3g} epochs over {}", counted(settings.steps, "step"),
                              counted(settings.global_batch, "sample"), settings.micro_batch,
                              static_cast<double>(samples) / static_cast<double>(task.samples()),
                              task.describe_samples()));
  rank.log().info(describe_schedule(settings.schedule, options.step.schedule, starting_weights(declared.source)));
  warn_of_idle_ranks(settings.global_batch, settings.micro_batch, rank.host().size(), rank.log());
  if (settings.schedule.warmup_steps > settings.steps)
    rank.log().warn("the run ends during --warmup, so it never reaches --lr");
}

/// One job of a run, from its options to its last checkpoint or its model.
class TrainingJob {
 public:
  TrainingJob(TrainOptions options, MpiJob& job)
      : options_(std::move(options)), rank_(job, options_.job), series_(RunFolder::checkpoints(options_.out)) {}

  void run() {
    if (!prepare()) {
      return rank_.log().info(
          fmt::format("the run had finished already. The model is in {}", RunFolder::model(options_.out).string()));
    }
    const int signal = train();
    if (steps_done_ == settings_.steps) {
      finish_save();
      export_model();
    } else {
      require_saved();
      rank_.log().info(fmt::format("stopped at step {}, which is saved in {}. To go on: fsdp train --out {} --resume",
                                   steps_done_, series_.committed(steps_done_).string(), options_.out));
      note_stop(signal);
    }
    if (tracer_) finish_trace();  // Last, so that its failure loses nothing.
  }

 private:
  using Clock = std::chrono::steady_clock;

  /// All that can be refused is, before anything in --out changes, but for what finding a checkpoint takes. Returns
  /// false if the run has finished already.
  bool prepare() {
    require(options_.step.trace.empty() || !RunFolder::uses(options_.out, options_.step.trace),
            "--trace {} is where the run writes something else. Give another name", options_.step.trace);
    std::optional<Checkpoint> checkpoint;
    std::optional<RunState> saved;
    if (options_.resume) {
      if (!present(options_.out)) require_model_and_data();
      claim_folder();
      checkpoint = series_.open_newest(rank_.host(), rank_.log());
    }
    if (checkpoint) {
      saved = RunState::read(*checkpoint);
      steps_done_ = saved_step_ = checkpoint->step();
      if (!RunRecord::read_or_infer(options_.out).recipe) options_ = resume_from_checkpoint(options_, *saved);
    }
    require_model_and_data();
    declared_ = DeclaredModel::find(options_.model, rank_.log(), options_.step.dropout);
    std::optional<DType>& dtype = options_.step.param_dtype;
    if (saved && !dtype) dtype = saved->param_dtype;
    dtype = choose_param_dtype(dtype, rank_.least_gpu_share(), rank_.log());

    tasks_ = declared_->open_for_training(options_, rank_, saved ? &*saved : nullptr);
    tasks_.check(options_);
    const int64_t samples_taken = saved ? saved->position.samples : 0;
    if (saved) {
      ScheduleOptions& schedule = options_.step.schedule;
      schedule.lr = schedule.lr.value_or(saved->lr);
      schedule.warmup_steps = schedule.warmup_steps.value_or(saved->warmup_steps);
    }
    settings_ =
        choose_settings(options_, declared_->source, *tasks_.training, rank_.host().size(), steps_done_, samples_taken);
    if (saved && saved->sampling == Sampling::kVersion1) settings_.last_batch.reset();
    // The default follows the number of ranks, and the bits of the result follow it. With batch norm they follow the
    // samples of all ranks in one pass instead, which the default keeps as they were.
    const bool keeps_micro_batch = saved && !options_.step.micro_batch && !tasks_.training->mixes_samples();
    if (keeps_micro_batch) {
      settings_.micro_batch = std::min(saved->micro_batch, ceil_div(settings_.global_batch, rank_.host().size()));
    }
    keep_ = options_.keep.value_or(saved ? saved->keep : kDefaultKeep);
    const Strategy strategy = start_engine(keeps_micro_batch);
    settings_.micro_batch = strategy.micro_batch;
    if (rank_.host().rank() == 0) state_ = describe_run(options_, *declared_, *tasks_.training, settings_, keep_);
    if (tasks_.training->mixes_samples()) {
      const int64_t together = std::min(settings_.global_batch, rank_.host().size() * settings_.micro_batch);
      state_.free["micro-batch times ranks"] = std::to_string(together);
    }
    if (saved) state_.sampling = saved->sampling;
    describe_job(state_, options_, rank_);
    state_.files = with_stop_tokens(state_.files);  // The run is still identified by the files that it was given.
    if (options_.resume && folder_) check_same_run(saved);
    if (rank_.engine().any_rank(options_.resume && folder_ && has_finished())) {
      if (folder_) folder_->restore_model_files(state_.files, options_.exported.dtype);
      return false;
    }
    if (saved) declared_->weights.reset();

    declared_->load(rank_, strategy.apply(declared_->stack(), rank_.context(), options_.step));
    Trainer& trainer = trainer_.emplace(rank_.context(), *tasks_.training, settings_);
    if (saved) {
      checkpoint->load(rank_.engine(), &trainer.optimizer());
      trainer.restore(saved->position);
    }
    rank_.host().barrier("ready to train");
    if (!options_.resume) claim_folder();
    if (folder_) claim_room();
    overwrites_ = rank_.engine().any_rank(folder_ && folder_->overwrites());
    if (!options_.step.trace.empty()) tracer_.emplace(rank_.device().timeline(), rank_.host(), options_.step.trace);
    if (folder_) folder_->begin(make_recipe(options_, declared_->source, state_, rank_.host().size()), steps_done_);
    stop_on_termination_signals();
    rank_.host().barrier("the run is recorded");
    const std::string origin = checkpoint           ? fmt::format("resumed from step {}", steps_done_)
                               : declared_->weights ? "loaded"
                                                    : "random";
    announce(options_, *declared_, origin, *tasks_.training, settings_,
             samples_taken + (settings_.steps - steps_done_ - 1) * settings_.global_batch +
                 settings_.last_batch.value_or(settings_.global_batch),
             rank_);
    return true;
  }

  void require_model_and_data() const {
    require(!options_.model.empty() && !options_.data.empty(),
            "{} has no record of a run, so --resume needs --model and --data. Give them, or check --out", options_.out);
  }

  /// Throws if resuming would go on with, or replace the model of, a run that was made from something else.
  void check_same_run(const std::optional<RunState>& saved) {
    if (!saved && !folder_->has_any_weights()) return;  // There is nothing to lose.
    const std::optional<Recipe>& recipe = folder_->record().recipe;
    if (saved || recipe) {
      const RunState earlier = saved ? *saved : RunState{.fixed = recipe->fixed, .free = recipe->free};
      if (starting_weights_are_gone() && earlier.fixed.contains(kStartingWeights)) {
        state_.fixed[kStartingWeights] = earlier.fixed.at(kStartingWeights);
      }
      state_.check_continues(earlier, rank_.log());
    }
    require(saved || (recipe && has_finished()),
            "{0} holds a finished model but no checkpoint to go on from. To train it further, give --model {1} and "
            "another --out. To start again, give --overwrite in place of --resume. fsdp export {0} converts it",
            options_.out, RunFolder::model(options_.out).string());
  }

  /// Whether --model is still the run's own folder for it, but its weights were deleted, or replaced by the run itself.
  bool starting_weights_are_gone() const {
    const std::optional<Recipe>& recipe = folder_->record().recipe;
    if (!recipe || !recipe->options.contains("--model")) return false;
    const auto is_source = [&](const Path& folder) {
      std::error_code absent;
      return std::filesystem::equivalent(folder, declared_->source.folder, absent);
    };
    return std::ranges::any_of(recipe->options.at("--model"), is_source) &&
           (declared_->source.weights.empty() || is_source(RunFolder::model(options_.out)));
  }

  std::string model_stamp() const {
    const ExportOptions& exported = options_.exported;
    return fmt::format("step {}, {}, files of {} bytes{}\n", settings_.steps, exported.dtype, exported.max_file_bytes,
                       exported.rounding == Rounding::kNearest ? ", rounded to the nearest" : "");
  }

  /// A job that is queued once too often leaves the model alone.
  bool has_finished() const { return folder_->record().model_stamp == model_stamp() && folder_->has_weights(); }

  int64_t last_step() const { return std::min(settings_.steps, options_.stop_after.value_or(settings_.steps)); }

  /// A run with any checkpoint gets one of its last step, so that its newest is never behind its model.
  bool saves_last() const {
    return options_.save_every > 0 || options_.stop_after == last_step() || options_.resume || saved_step_ > 0;
  }

  /// The most checkpoints beyond those on the disk now that the options will have there at once.
  int64_t planned_checkpoints() const {
    const int64_t last = last_step();
    if (steps_done_ >= last || !saves_last()) return 0;
    const int64_t every = options_.save_every;
    const int64_t saves = 1 + (every > 0 ? (last - 1) / every - steps_done_ / every : 0);
    // The oldest goes only after the newest is committed.
    return keep_ == 0 ? saves : std::clamp<int64_t>(keep_ + 1 - std::ssize(series_.steps()), 1, saves);
  }

  /// Refuses a run whose model or planned checkpoints could not be written.
  void claim_room() {
    folder_->check_model_names(state_.files);
    std::vector<Slot> slots = model_slots(rank_.engine());
    std::vector<TensorInfo> arrays;
    arrays.reserve(slots.size());
    for (const Slot& slot : slots) arrays.push_back({slot.names.front(), slot.dtype, slot.shape});
    // A writer opens all of its files at once, so one that writes nothing meets every limit on their number.
    std::ignore = WeightsWriter(folder_->begin_model(), arrays, options_.exported);
    const int64_t model_bytes = bytes_on_disk(slots, options_.exported.dtype, state_.files);
    folder_->claim_room(model_bytes, options_.exported.max_file_bytes);

    for (Slot& slot : optimizer_slots(trainer_->optimizer())) slots.push_back(std::move(slot));
    const int64_t checkpoint_bytes = bytes_on_disk(slots, DType::kFloat32, state_.files);
    const std::optional<int64_t> room = folder_->free_bytes();
    if (!room) return;
    const int64_t count = planned_checkpoints();
    require(*room / checkpoint_bytes >= count,
            "{} has {} free beside the model's {}, and the run will need {} of {} each. Free some space, choose "
            "another --out{}",
            options_.out, format_bytes(*room), format_bytes(model_bytes), counted(count, "more checkpoint"),
            format_bytes(checkpoint_bytes), count > 2 ? ", or give a lower --keep" : "");
    if (*room >= checkpoint_bytes) return folder_->claim_spare_room(checkpoint_bytes);
    if (steps_done_ == settings_.steps) return;
    rank_.log().warn(
        fmt::format("{} has room for the model, but not for a checkpoint of {}, so the run cannot be saved "
                    "if it is stopped",
                    options_.out, format_bytes(checkpoint_bytes)));
  }

  Strategy start_engine(bool keeps_micro_batch) {
    const Plan plan = start_by_plan(rank_, {.options = options_.step,
                                            .settings = settings_,
                                            .training = *tasks_.training,
                                            .validation = tasks_.validation.get(),
                                            .eval_every = options_.eval_every,
                                            .job = rank_.as_dry_job(),
                                            .keeps_micro_batch = keeps_micro_batch});
    planned_bytes_ = plan.peak_bytes();
    return plan.strategy;
  }

  void claim_folder() {
    using enum RunFolder::Earlier;
    if (rank_.host().rank() == 0) {
      folder_.emplace(options_.out, options_.resume ? kResume : options_.overwrite ? kOverwrite : kRefuse, rank_.log());
    }
    rank_.host().barrier("--out is locked");
    const std::optional<int> outsider = first_rank_outside(options_.out, rank_.host());
    if (!outsider) return;
    const std::string problem = fmt::format(
        "rank {} does not see what rank 0 writes to {}, so no checkpoint can be saved", *outsider, options_.out);
    require(options_.save_every == 0 && !options_.stop_after && !options_.resume &&
                options_.save_interval_seconds.value_or(0) == 0,
            "{}. Choose an --out on a file system that all ranks share", problem);
    options_.save_interval_seconds = 0;
    rank_.log().warn(problem + ", by the clock or on a signal. Rank 0 will still write the model");
  }

  /// Returns the signal that stopped it, or 0.
  int train() {
    const int64_t last = last_step();
    Progress& progress =
        progress_.emplace(rank_.log(), tasks_.training->target_noun(), steps_done_ + 1, settings_.steps);
    buffers_.emplace(rank_.engine());
    last_save_ = Clock::now();
    int signal = 0;
    while (signal == 0 && steps_done_ < last) {
      StepMetrics metrics = take_step(steps_done_ + 1, last);
      ++steps_done_;
      if (tracer_) tracer_->after_step();
      validate(metrics);
      if (folder_) folder_->add_metrics(metrics);
      progress.report(metrics);
      if (writer_) survive([&] { writer_->throw_if_failed(); });
      if (!std::isfinite(metrics.loss)) continue;  // fp16 may yet recover, but this must not displace a checkpoint.
      // Signals and clocks differ between the ranks, which must all save or none.
      const double interval = options_.save_interval_seconds.value_or(kDefaultSaveSeconds);
      const bool overdue = interval > 0 && std::chrono::duration<double>(Clock::now() - last_save_).count() >= interval;
      std::array<int64_t, 2> reasons{stop_signal(), overdue ? 1 : 0};
      rank_.host()
          .all_reduce(Tensor::borrow(reasons), Reduction::kMax, rank_.engine().groups().label("whether to save"))
          .wait();
      signal = static_cast<int>(reasons[0]);
      const bool due = options_.save_every > 0 && steps_done_ % options_.save_every == 0;
      if (steps_done_ == last ? saves_last() : signal != 0 || due || reasons[1] != 0)
        save(signal != 0 || steps_done_ == last);
    }
    return signal;
  }

  StepMetrics take_step(int64_t number, int64_t last) {
    const Position before = trainer_->position();
    const auto undo = [&] {
      trainer_->optimizer().zero_grad();
      trainer_->restore(before);
      buffers_->restore();
    };
    buffers_->take();
    try {
      const StepMetrics metrics = trainer_->step(number);
      if (number == last && !std::isfinite(metrics.loss)) {
        throw Diverged(
            fmt::format("training diverged: at its last step, {}, the loss is NaN or infinite. Lower --lr, or use "
                        "bf16, which has fp32's range",
                        number));
      }
      return metrics;
    } catch (const Diverged& error) {
      if (number == 1) throw;
      undo();
      save_diverged(error);
    } catch (const BadData& error) {
      if (number == 1) throw;
      undo();
      save_and_fail(error);
    }
  }

  /// Training is not lost to a fault in the validation data.
  void validate(StepMetrics& metrics) {
    const bool due =
        steps_done_ == settings_.steps || (options_.eval_every > 0 && steps_done_ % options_.eval_every == 0);
    if (!due || !tasks_.validation || !std::isfinite(metrics.loss)) return;
    try {
      metrics.validation = evaluate(rank_.context(), *tasks_.validation,
                                    tasks_.validation->micro_batch_like(*tasks_.training, settings_.micro_batch));
      metrics.peak_bytes = peak_bytes_of_any_rank(rank_.engine());
    } catch (const BadData& error) {
      if (folder_) folder_->add_metrics(metrics);
      save_and_fail(error);
    } catch (const Diverged& error) {
      if (folder_) folder_->add_metrics(metrics);
      save_diverged(error);
    }
  }

  /// Runs part of a save. Its failure is a warning, because training can go on and the model has its own room.
  void survive(const std::function<void()>& part_of_save) {
    try {
      part_of_save();
    } catch (const PeerError&) {
      throw;
    } catch (const Error& error) {
      save_failure_ = error.what();
      rank_.log().warn(*save_failure_);
    }
  }

  /// Afterwards all ranks have the same save_failure_.
  void finish_save() {
    if (writer_) survive([&] { writer_->wait(); });
  }

  /// The job is `ending` if it will take no further step.
  void start_save(const CheckpointSeries& series, bool ending) {
    finish_save();
    // A quota does not show in the free space, so a job's last save and one after a failure always get the spare room.
    if (folder_) folder_->release_spare_room(ending || save_failure_);
    save_failure_.reset();
    if (!writer_ || writer_folder_ != series.folder()) {
      CheckpointOptions options{.keep = keep_, .log = rank_.log()};
      if (rank_.engine().options().offload.to != Offload::kDisk) {
        // The pools may not yet have taken all that they will.
        const int64_t unplanned = rank_.device().budget().limit() - planned_bytes_;
        options.snapshot_limit_bytes =
            std::min(available_memory_bytes() / 2 / rank_.ranks_on_host(),
                     rank_.device().space() == Space::kHost ? unplanned : Budget::kUnlimited);
      }
      writer_.emplace(rank_.engine(), series, options);
      writer_folder_ = series.folder();
    }
    state_.position = trainer_->position();
    if (folder_) folder_->sync();
    writer_->save(steps_done_, &trainer_->optimizer(), folder_ ? state_.to_extra() : ExtraState());
  }

  void save(bool ending) {
    start_save(overwrites_ ? RunFolder::incoming(options_.out) : series_, ending);
    saved_step_ = steps_done_;
    if (overwrites_) {
      finish_save();
      if (!save_failure_)
        survive([&] { on_folder("the earlier run is replaced", [&] { folder_->commit_incoming(); }); });
      overwrites_ = rank_.engine().any_rank(folder_ && folder_->overwrites());
    }
    last_save_ = Clock::now();
  }

  /// Returns once the present step is committed, or has failed to be.
  void save_and_wait() {
    finish_save();
    if (saved_step_ == steps_done_ && !save_failure_) return;
    save(true);
    finish_save();
  }

  void require_saved() {
    finish_save();
    require(!save_failure_, "{}", save_failure_.value_or(""));
  }

  [[noreturn]] void save_and_fail(const Error& error) {
    save_and_wait();
    require(!save_failure_, "{}. Also, {}", error.what(), save_failure_.value_or(""));
    fail("{}. Step {} is saved, so add --resume to go on", error.what(), steps_done_);
  }

  /// The step that was not finite has changed nothing. The one before may be to blame, though, so this state displaces
  /// no checkpoint and --resume does not take it.
  [[noreturn]] void save_diverged(const Diverged& error) {
    const CheckpointSeries aside = RunFolder::diverged(options_.out);
    start_save(aside, true);
    finish_save();
    if (save_failure_) throw Diverged(fmt::format("{}. Also, {}", error.what(), *save_failure_));
    on_folder("earlier divergences are removed", [&] {
      for (const int64_t step : aside.steps()) {
        if (step != steps_done_) aside.remove(step);
      }
    });
    throw Diverged(fmt::format("{}. The weights after the last update are in {}", error.what(),
                               aside.committed(steps_done_).string()));
  }

  /// Runs `action` on the rank that holds the folder. If it fails, all ranks throw. Collective.
  void on_folder(std::string_view label, const std::function<void()>& action) {
    together(rank_.host(), label, [&] {
      if (folder_) action();
    });
  }

  void finish_trace() {
    const Profile profile = tracer_->finish();
    if (profile.steps == 0) return;
    for (const std::string& line : profile.describe()) rank_.log().info(line);
    rank_.log().info(fmt::format("the timeline is in {}, which Perfetto opens", options_.step.trace));
  }

  /// If the model cannot be written, a checkpoint keeps the training.
  void export_model() {
    try {
      Path partial;
      on_folder("the model is begun", [&] {
        folder_->check_model_names(state_.files);
        partial = folder_->begin_model();
        write_model_files(partial, state_.files, options_.exported.dtype);
      });
      save_weights(rank_.engine(), partial, options_.exported);
    } catch (const PeerError&) {
      throw;
    } catch (const Error& error) {
      save_and_fail(error);
    }
    if (folder_) folder_->commit_model(model_stamp());
    rank_.log().info(fmt::format("finished in {}. The model is in {}", format_duration(progress_->elapsed_seconds()),
                                 RunFolder::model(options_.out).string()));
  }

  TrainOptions options_;  // Its parameter dtype is settled by prepare().
  Rank rank_;
  std::unique_ptr<DeclaredModel> declared_;
  CheckpointSeries series_;
  std::optional<RunFolder> folder_;  // On rank 0.
  Tasks tasks_;
  TrainSettings settings_;
  RunState state_;  // On rank 0.
  std::optional<Trainer> trainer_;
  std::optional<Progress> progress_;
  std::optional<CheckpointWriter> writer_;  // Ends before the folder's lock does.
  Path writer_folder_;
  std::optional<std::string> save_failure_;  // Why the last save failed.
  Clock::time_point last_save_;
  std::optional<BufferBackup> buffers_;
  std::optional<Tracer> tracer_;
  bool overwrites_ = false;  // The folder is still an earlier run's.
  int64_t saved_step_ = 0;   // The last at which a save began.
  int64_t planned_bytes_ = 0;
  int64_t keep_ = 0;
  int64_t steps_done_ = 0;
};

}  // namespace

void run(const TrainOptions& options, MpiJob& job) {
  std::signal(SIGPIPE, SIG_IGN);  // The run outlives whatever reads its log.
  TrainingJob(options.resume ? resume_from_record(options, job.topology().size) : options, job).run();
}

}  // namespace fsdp::trainer
