#pragma once

#include "trainer/buffer_backup.h"
#include "trainer/declared_model.h"
#include "trainer/plan/dry_run.h"
#include "trainer/progress.h"
#include "trainer/references.h"
#include "trainer/run_writer.h"
#include "trainer/stop_signals.h"
#include "trainer/tracer.h"

namespace fsdp::trainer {

/// One job of a run, from its options to its last checkpoint or its model. Its calls are collective.
class TrainingRun {
 public:
  /// The context and the model must outlive it.
  TrainingRun(nn::JobContext& context, DeclaredModel& declared, TrainOptions options);

  TrainResult run();

  /// After run(), the task's model is sharded and holds the trained weights.
  const Task& task() const { return task_; }
  int64_t micro_batch() const { return settings_.micro_batch; }

 private:
  // training_run_start.cpp has these.
  bool prepare();
  void choose_settings_and_plan(const std::optional<RunState>& saved);
  void check_same_run(const RunFolder& folder, const std::optional<RunState>& saved);
  bool starting_weights_are_gone(const RunFolder& folder) const;
  bool has_finished(const RunFolder& folder) const;
  void require_base_outside_run() const;
  void start_model(const std::optional<RunState>& saved);
  void load_finished_model();
  void announce() const;

  int train(const StopSignals& signals, Progress& progress);
  StepMetrics take_step(int64_t number);
  Evaluation evaluate_validation_data();
  void validate_start(const Progress& progress);
  void validate(StepMetrics& metrics);
  std::optional<std::string> call_on_step(const StepMetrics& metrics) const;
  void announce_best(const RunWriter::Best& best) const;
  void finish_trace();

  nn::JobContext& context_;
  JobState& job_;
  DeclaredModel& declared_;
  TrainOptions options_;  // prepare() settles its parameter dtype.
  RunWriter writer_;
  std::optional<Checkpoint> checkpoint_;  // It is kept until it is loaded.
  Task task_;
  std::optional<StoredReferences> references_;
  TrainSettings settings_;
  MemoryPlan plan_;
  RunState state_;  // It is complete on rank 0 only.
  int64_t keep_ = 0;
  std::optional<TrainingLoop> loop_;
  std::optional<BufferBackup> buffers_;
  std::optional<Tracer> tracer_;
  std::optional<Evaluation> initial_validation_;  // Only a job that starts the run has it.
  int64_t steps_done_ = 0;
};

}  // namespace fsdp::trainer
