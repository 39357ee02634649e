#include <algorithm>
#include <cmath>

#include "runtime/arithmetic.h"
#include "runtime/check.h"
#include "runtime/format.h"
#include "sharding/checkpoint/checkpoint_writer.h"
#include "sharding/checkpoint/shared_folder.h"
#include "trainer/commands/default_schedule.h"
#include "trainer/commands/describe_run.h"
#include "trainer/machine.h"
#include "trainer/plan/start.h"
#include "trainer/progress.h"
#include "trainer/run_folder.h"
#include "trainer/tracer.h"

namespace fsdp::trainer {
namespace {

constexpr int64_t kDefaultKeep = 2;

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
      : options_(std::move(options)),
        rank_(job, options_.job),
        declared_(DeclaredModel::find(options_.model, rank_.log(), options_.step.dropout)),
        series_(RunFolder::checkpoints(options_.out)) {}

  void run() {
    prepare();
    const bool finished = train();
    if (writer_) writer_->wait();
    if (finished) {
      export_model();
    } else {
      rank_.log().info(fmt::format("stopped at step {}, which is saved in {}. Add --resume to go on", steps_done_,
                                   series_.committed(steps_done_).string()));
    }
    if (tracer_) finish_trace();  // Last, so that its failure loses nothing.
  }

 private:
  /// All that can be refused is, before anything in --out changes, but for what finding a checkpoint takes.
  void prepare() {
    require(options_.step.trace.empty() || !RunFolder::uses(options_.out, options_.step.trace),
            "--trace {} is where the run writes something else. Give another name", options_.step.trace);
    std::optional<Checkpoint> checkpoint;
    std::optional<RunState> saved;
    if (options_.resume) {
      claim_folder();
      checkpoint = series_.open_newest(rank_.host(), rank_.log());
    }
    if (checkpoint) {
      saved = RunState::read(*checkpoint);
      steps_done_ = checkpoint->step();
    }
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
    if (saved) {
      state_.check_continues(*saved, rank_.log());
      declared_->weights.reset();
    }

    declared_->load(rank_, strategy.apply(declared_->stack(), rank_.context(), options_.step));
    Trainer& trainer = trainer_.emplace(rank_.context(), *tasks_.training, settings_);
    if (saved) {
      checkpoint->load(rank_.context().engine(), &trainer.optimizer());
      trainer.restore(saved->position);
    }
    rank_.host().barrier("ready to train");
    if (!options_.resume) claim_folder();
    if (folder_) folder_->require_room(count_parameters(declared_->stack()) * size_of(options_.exported.dtype));
    rank_.host().barrier("--out has room");
    if (!options_.step.trace.empty()) tracer_.emplace(rank_.device().timeline(), rank_.host(), options_.step.trace);
    const std::string origin = checkpoint           ? fmt::format("resumed from step {}", steps_done_)
                               : declared_->weights ? "loaded"
                                                    : "random";
    announce(options_, *declared_, origin, *tasks_.training, settings_,
             samples_taken + (settings_.steps - steps_done_) * settings_.global_batch, rank_);
    if (options_.resume && !checkpoint && folder_ && folder_->has_model()) {
      rank_.log().warn(fmt::format(
          "{} holds a finished run but no checkpoint, so this one starts afresh, and at its end replaces that model",
          options_.out));
    }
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
      folder_.emplace(options_.out, options_.resume ? kResume : options_.overwrite ? kOverwrite : kRefuse);
    }
    rank_.host().barrier("--out is locked");
    const std::optional<int> outsider = first_rank_outside(options_.out, rank_.host());
    if (!outsider) return;
    const std::string problem = fmt::format(
        "rank {} does not see what rank 0 writes to {}, so no checkpoint can be saved", *outsider, options_.out);
    require(options_.save_every == 0 && !options_.stop_after && !options_.resume,
            "{}. Choose an --out on a file system that all ranks share", problem);
    rank_.log().warn(problem + ", as on SIGUSR1. Rank 0 will still write the model");
  }

  /// False if it stopped before the last step.
  bool train() {
    const int64_t last = std::min(settings_.steps, options_.stop_after.value_or(settings_.steps));
    const bool saves_last = options_.save_every > 0 || options_.stop_after == last || options_.resume;
    Progress& progress =
        progress_.emplace(rank_.log(), tasks_.training->target_noun(), steps_done_ + 1, settings_.steps);
    for (bool stop = false; !stop && steps_done_ < last;) {
      StepMetrics metrics = take_step(steps_done_ + 1, last);
      ++steps_done_;
      if (tracer_) tracer_->after_step();
      validate(metrics);
      if (folder_) folder_->record(metrics);
      progress.report(metrics);
      if (writer_) writer_->throw_if_failed();
      if (!std::isfinite(metrics.loss)) continue;  // fp16 may yet recover, but this must not displace a checkpoint.
      stop = rank_.context().engine().any_rank(stop_requested());
      const bool due = options_.save_every > 0 && steps_done_ % options_.save_every == 0;
      if (stop || due || (steps_done_ == last && saves_last)) save(series_);
    }
    return steps_done_ == settings_.steps;
  }

  StepMetrics take_step(int64_t number, int64_t last) {
    StepMetrics metrics;
    try {
      metrics = trainer_->step(number);
      if (number == last && !std::isfinite(metrics.loss)) {
        throw Diverged(
            fmt::format("training diverged: at its last step, {}, the loss is NaN or infinite. Lower --lr, or use "
                        "bf16, which has fp32's range",
                        number));
      }
    } catch (const Diverged& error) {
      if (!settings_.scale_loss || number == 1) throw;
      // Steps that overflowed have changed nothing. These weights are for a look, and --resume does not take them.
      const CheckpointSeries aside(Path(options_.out) / "diverged");
      if (writer_) writer_->wait();
      writer_.reset();
      save(aside);
      writer_->wait();
      throw Diverged(fmt::format("{}. The weights after the last update are in {}", error.what(),
                                 aside.committed(steps_done_).string()));
    }
    return metrics;
  }

  /// Training is not lost to a fault in the validation data.
  void validate(StepMetrics& metrics) {
    const bool due =
        steps_done_ == settings_.steps || (options_.eval_every > 0 && steps_done_ % options_.eval_every == 0);
    if (!due || !tasks_.validation || !std::isfinite(metrics.loss)) return;
    try {
      metrics.validation = evaluate(rank_.context(), *tasks_.validation,
                                    tasks_.validation->micro_batch_like(*tasks_.training, settings_.micro_batch));
      metrics.peak_bytes = peak_bytes_of_any_rank(rank_.context().engine());
    } catch (const BadData& error) {
      if (folder_) folder_->record(metrics);
      save(series_);
      writer_->wait();
      fail("{}. Step {} is saved, so add --resume to go on", error.what(), steps_done_);
    }
  }

  void save(const CheckpointSeries& series) {
    if (!writer_) {
      CheckpointOptions options{.keep = keep_, .log = rank_.log()};
      if (rank_.context().engine().options().offload.to != Offload::kDisk) {
        // The pools may not yet have taken all that they will.
        const int64_t unplanned = rank_.device().budget().limit() - planned_bytes_;
        options.snapshot_limit_bytes =
            std::min(available_memory_bytes() / 2 / rank_.ranks_on_host(),
                     rank_.device().space() == Space::kHost ? unplanned : Budget::kUnlimited);
      }
      writer_.emplace(rank_.context().engine(), series, options);
    }
    state_.position = trainer_->position();
    if (folder_) folder_->sync();
    writer_->save(steps_done_, &trainer_->optimizer(), folder_ ? state_.to_extra() : ExtraState());
  }

  void finish_trace() {
    const Profile profile = tracer_->finish();
    if (profile.steps == 0) return;
    for (const std::string& line : profile.describe()) rank_.log().info(line);
    rank_.log().info(fmt::format("the timeline is in {}, which Perfetto opens", options_.step.trace));
  }

  /// A job that is queued once too often leaves the model alone, with whatever has been put beside it.
  void export_model() {
    const ExportOptions& exported = options_.exported;
    const std::string stamp =
        fmt::format("step {}, {}, files of {} bytes\n", steps_done_, exported.dtype, exported.max_file_bytes);
    if (rank_.context().engine().any_rank(folder_ && folder_->model_stamp() == stamp)) {
      return rank_.log().info(
          fmt::format("the run had finished already. The model is in {}", RunFolder::model(options_.out).string()));
    }
    const Path partial = folder_ ? folder_->begin_model() : Path();
    if (folder_) write_model_files(partial, state_.files, exported.dtype);
    save_weights(rank_.context().engine(), partial, exported);
    if (folder_) folder_->commit_model(stamp);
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
  std::optional<Tracer> tracer_;
  int64_t planned_bytes_ = 0;
  int64_t keep_ = 0;
  int64_t steps_done_ = 0;
};

}  // namespace

void run(const TrainOptions& options, MpiJob& job) { TrainingJob(options, job).run(); }

}  // namespace fsdp::trainer
