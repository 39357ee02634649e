#pragma once

#include "fsdp/trainer.h"
#include "trainer/event_file.h"

namespace fsdp::trainer {

/// A run's metrics, in metrics.jsonl and in tensorboard/.
class MetricsLog {
 public:
  /// Keeps the first `kept_steps` steps that `folder` has, and drops the rest, so that a run which goes on from there
  /// has each step once.
  MetricsLog(const Path& folder, int64_t kept_steps);

  static Path lines_path(const Path& folder) { return folder / "metrics.jsonl"; }

  void record(const StepMetrics& metrics) const;
  /// Returns once all that was recorded is on the disk.
  void sync() const;

 private:
  File lines_;
  EventFile events_;
};

}  // namespace fsdp::trainer
