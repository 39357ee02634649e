#pragma once

#include <optional>

#include "sharding/checkpoint/series.h"
#include "trainer/metrics_log.h"

namespace fsdp::trainer {

/// What a run writes under --out. One process of the job holds it, under a lock that dies with that process.
class RunFolder {
 public:
  /// What to do about an earlier run's model or checkpoints.
  enum class Earlier : uint8_t { kRefuse, kOverwrite, kResume };

  static CheckpointSeries checkpoints(const Path& run) { return CheckpointSeries(run / "checkpoints"); }
  static Path model(const Path& run) { return run / "model"; }

  /// Whether `path` is the folder, or is or lies in anything that a run writes there.
  static bool uses(const Path& run, const Path& path);

  /// Makes the folder. Throws if another job holds it.
  RunFolder(Path path, Earlier earlier);
  RunFolder(const RunFolder&) = delete;
  RunFolder& operator=(const RunFolder&) = delete;
  /// Removes a model that was begun but not committed.
  ~RunFolder();

  void require_room(int64_t model_bytes) const;

  /// Adds a step to the metrics. The first drops those of any later step, and with kOverwrite the earlier run's
  /// checkpoints. From step 1 on, a finished run's lines are kept as metrics.jsonl.old for as long as its model is.
  void record(const StepMetrics& metrics);
  /// Makes the metrics durable, as they must be before a checkpoint of the same step is.
  void sync() const;

  /// An empty folder to write the model into.
  Path begin_model();
  /// Makes that the run's model, in one step. Until then an earlier run's model is untouched.
  void commit_model(std::string_view stamp);
  bool has_model() const;
  /// What the model was committed with, if no step has been recorded since.
  std::string model_stamp() const;

 private:
  Path metrics_path() const { return MetricsLog::lines_path(path_); }
  Path old_metrics() const { return path_ / "metrics.jsonl.old"; }
  Path model() const { return model(path_); }
  Path stamp_path() const { return path_ / ".exported"; }
  Path partial_model() const { return path_ / "model.partial"; }

  Path path_;
  Earlier earlier_;
  std::optional<File> lock_;
  std::optional<MetricsLog> metrics_;
};

}  // namespace fsdp::trainer
