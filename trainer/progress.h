#pragma once

#include <chrono>

#include "fsdp/trainer.h"
#include "runtime/log.h"

namespace fsdp::trainer {

/// Logs a line now and then: often at first, then about once a minute. Lines are never redrawn, because mpirun hides
/// whether they end up in a terminal or in a file.
class Progress {
 public:
  Progress(Logger log, std::string_view target_noun, int64_t first_step, int64_t steps);

  /// Logs the validation of the starting weights, as step 0.
  void report_start(const Evaluation& validation) const;
  /// Call after every step. Validation, the first step and the last are always logged.
  void report(const StepMetrics& metrics);

  double elapsed_seconds() const;

 private:
  Logger log_;
  std::string target_noun_;
  int64_t first_step_;
  int64_t steps_;
  std::chrono::steady_clock::time_point started_ = std::chrono::steady_clock::now();
  double first_step_seconds_ = 0;

  // Since the last line.
  double logged_at_seconds_ = 0;
  int64_t unlogged_targets_ = 0;
  double unlogged_loss_ = 0;                        // Summed over those targets.
  std::map<std::string, double> unlogged_metrics_;  // The objective's metrics are summed likewise.
  int64_t unlogged_tokens_ = 0;
  int64_t unlogged_skips_ = 0;
  double unlogged_ms_ = 0;
};

}  // namespace fsdp::trainer
