#pragma once

#include <optional>

#include "sharding/checkpoint/series.h"
#include "trainer/metrics_log.h"
#include "trainer/model_files.h"
#include "trainer/run_record.h"

namespace fsdp::trainer {

/// What a run writes under --out. One process of the job holds it, under a lock that dies with that process. It only
/// ever replaces or removes files that a run wrote, and a kill at any moment leaves a folder that the next job can use.
class RunFolder {
 public:
  /// What to do about an earlier run's model or checkpoints.
  enum class Earlier : uint8_t { kRefuse, kOverwrite, kResume };

  static CheckpointSeries checkpoints(const Path& run) { return CheckpointSeries(run / "checkpoints"); }
  /// A run that overwrites another saves its first checkpoint here, so that the two runs' checkpoints never mix.
  static CheckpointSeries incoming(const Path& run) { return CheckpointSeries(run / "checkpoints.new"); }
  /// The state before a step that was not finite.
  static CheckpointSeries diverged(const Path& run) { return CheckpointSeries(run / "diverged"); }
  /// The weights of the step with the lowest validation loss, under --keep-best.
  static CheckpointSeries best(const Path& run) { return CheckpointSeries(run / "checkpoints.best"); }
  static Path model(const Path& run) { return run / "model"; }
  static Path adapter(const Path& run) { return run / RunRecord::kAdapter; }

  /// Whether `path` is the folder, or is or lies in anything that a run writes there.
  static bool uses(const Path& run, const Path& path);

  /// Makes the folder, and finishes what a killed job left half done. Throws if another job holds the folder, or if
  /// something that no run wrote has a name that the run needs.
  RunFolder(Path path, Earlier earlier, Logger log = {});
  RunFolder(const RunFolder&) = delete;
  RunFolder& operator=(const RunFolder&) = delete;
  /// Removes a model that was begun but not committed.
  ~RunFolder();

  const RunRecord& record() const { return record_; }
  /// Whether model/ has all of the weights that a run wrote, and whether it has any file of weights at all.
  bool has_weights() const { return record_.has_weights(path_); }
  bool has_any_weights() const;
  /// Whether the folder is still that of an earlier run, which this one is to overwrite.
  bool overwrites() const { return overwrites_; }

  /// Throws if a model with these files would replace a file that no run wrote, or one that has been edited since.
  void check_model_names(const ModelFiles& files) const;
  /// Takes room for the model and holds it until begin_model(), so that a disk which fills up cannot cost the model.
  void claim_room(int64_t model_bytes, int64_t max_file_bytes);
  /// Takes room for one checkpoint too, if it can, so that a run can still be saved on a disk that has filled up.
  void claim_spare_room(int64_t checkpoint_bytes);
  /// Gives that room back for a save, if the disk has less than it left or if `anyway`.
  void release_spare_room(bool anyway);
  /// What the disk has left, if it says.
  std::optional<int64_t> free_bytes() const;

  /// Records the run, and drops the metrics and the best weights of any step after `steps_done`. An earlier run that is
  /// being overwritten keeps its record, its checkpoints, its model and, as metrics.jsonl.old, its metrics.
  void begin(Recipe recipe, int64_t steps_done);
  /// Metrics that cannot be written are only a warning, here and in sync().
  void add_metrics(const StepMetrics& metrics);
  /// Makes the metrics durable, as they must be before a checkpoint of the same step is.
  void sync();

  /// Makes the checkpoint in incoming() the folder's only one, and the folder this run's.
  void commit_incoming();

  /// An empty folder to write the model into, and below it any adapter.
  Path begin_model();
  /// Makes that the run's model. Until then an earlier model is untouched, and the user's files beside it always are.
  void commit_model(const std::string& stamp);
  /// Writes those of the finished model's `files` that have gone missing, and that it needs.
  void restore_model_files(ModelFiles files, DType dtype) const;

 private:
  Path metrics_path() const { return MetricsLog::lines_path(path_); }
  Path old_metrics() const { return path_ / "metrics.jsonl.old"; }
  Path model() const { return model(path_); }
  Path place(const Path& name) const { return RunRecord::place(path_, name); }
  Path partial_model() const { return path_ / "model.partial"; }

  void refuse_strangers() const;
  bool has_model() const;
  /// Whether the user has a model card, a licence or the like of their own in model/. It stays in place of the run's.
  bool user_provides(const std::string& name) const;
  void store(RunRecord record);
  /// The record as it will be once this run has committed something.
  RunRecord taken_over() const;
  /// Makes the changes that the record announces. It may be repeated after a kill.
  void finish_changes();
  void install_model() const;
  void forget_best_after(int64_t last_step) const;
  void restore_metrics();
  void try_metrics(const std::function<void()>& write);

  Path path_;
  Logger log_;
  std::optional<File> lock_;
  RunRecord record_;  // As it is on the disk.
  Recipe recipe_;
  bool overwrites_ = false;
  std::vector<File> claims_;
  std::optional<File> spare_claim_;
  std::optional<MetricsLog> metrics_;
  bool metrics_failed_ = false;
};

}  // namespace fsdp::trainer
