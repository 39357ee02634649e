#pragma once

#include <chrono>

#include "sharding/job_state.h"
#include "trainer/run_folder.h"
#include "trainer/run_state.h"

namespace fsdp::trainer {

/// Writes what a job leaves under --out: its metrics, its checkpoints and its model. Rank 0 holds the folder, and calls
/// are collective unless they say otherwise. A save that fails is only a warning while training can go on.
class RunWriter {
 public:
  /// The job and the options must outlive it.
  RunWriter(JobState& job, const TrainOptions& options);

  /// Locks the folder, and refuses it if it holds what the options do not allow for.
  void claim_folder();
  /// Returns null but on rank 0, and until the folder is claimed.
  RunFolder* folder() { return folder_ ? &*folder_ : nullptr; }
  std::optional<Checkpoint> open_newest_checkpoint();

  struct Run {
    const nn::Module* model = nullptr;
    RunState state;  // Rank 0's counts.
    Recipe recipe;
    int64_t steps_done = 0, steps = 0;
    int64_t keep = 0;
    int64_t planned_bytes = 0;  // What the rank's pools will hold, which a snapshot must leave them.
  };
  /// Refuses a run whose model or planned checkpoints could not be written, and otherwise records it. The model is
  /// sharded, and has its optimizer.
  void begin(Run run);

  /// These three are not collective.
  void add_metrics(const StepMetrics& metrics);
  bool save_is_overdue() const;
  /// A run with any checkpoint gets one of its last step, so that its newest is never behind its model.
  bool saves_last_step() const;

  /// Warns if the save in the background has failed.
  void poll();
  /// Starts to save. The job is `ending` if it will take no further step.
  void save(int64_t step, const Position& position, bool ending);
  /// Waits for the last save, and throws if it has failed.
  void require_saved();
  /// Saves the step unless that is done, and throws `error` with a word on how to go on.
  [[noreturn]] void save_and_fail(int64_t step, const Position& position, const Error& error);
  /// The step that was not finite has changed nothing. The one before may be to blame, though, so this state displaces
  /// no checkpoint and --resume does not take it.
  [[noreturn]] void save_diverged(int64_t step, const Position& position, const Diverged& error);

  // run_writer_best.cpp has what --keep-best takes.

  struct Best {
    int64_t step = 0;
    double loss = 0;  // In validation.
  };
  /// Saves the weights if no earlier step had so low a loss, and waits for that.
  void keep_if_best(const Best& candidate, const Position& position);
  const std::optional<Best>& best() const { return best_; }

  /// The model gets the weights of the best step, if one is kept. If the model cannot be written, a checkpoint keeps
  /// the training.
  void export_model(const Position& position);

 private:
  using Clock = std::chrono::steady_clock;
  /// The name under which the best step's checkpoint has its validation loss.
  static constexpr const char* kBestLoss = "val_loss";

  int64_t planned_checkpoints() const;
  ModelFiles files_to_write(int64_t step) const;
  void claim_room();
  void survive(const std::function<void()>& part_of_save);
  void finish_save();
  /// With a `best_loss`, it saves that in place of the optimizer's state.
  void start_save(const CheckpointSeries& series, int64_t step, const Position& position, bool ending,
                  std::optional<double> best_loss = {});
  void remove_superseded_best();
  void find_earlier_best();
  bool restore_best();
  void on_folder(std::string_view label, const std::function<void()>& action);

  JobState& job_;
  const TrainOptions& options_;
  CheckpointSeries series_;
  double save_interval_;
  Run run_;
  std::optional<RunFolder> folder_;
  std::optional<CheckpointWriter> writer_;  // It ends before the folder's lock does.
  Path writer_folder_;
  std::optional<std::string> save_failure_;  // Why the last save failed.
  std::optional<Best> best_;
  Clock::time_point last_save_;
  bool overwrites_ = false;  // The folder is still an earlier run's.
  int64_t saved_step_ = 0;   // The last step at which a save began.
};

/// Returns the text by which a run's record tells whether model/ is the result of these options.
std::string model_stamp(int64_t steps, const TrainOptions& options);

/// Returns the last step that a job with these options takes, of a run of `steps`.
inline int64_t last_step(const TrainOptions& options, int64_t steps) {
  return std::min(steps, options.stop_after.value_or(steps));
}

}  // namespace fsdp::trainer
