#pragma once

#include <optional>

#include "collectives/communicator.h"
#include "fsdp/plan.h"
#include "io/file.h"

namespace fsdp::trainer {

/// The time of a step, on average.
struct Profile {
  /// In lines without their ends.
  std::vector<std::string> describe() const;

  int64_t steps = 0;
  Breakdown mean;  // Over the ranks.
  /// A collective also lasts while it waits for a slower rank. These are the least of any rank in each step.
  double communication_seconds = 0, exposed_seconds = 0;
  std::vector<double> busy_seconds;  // By rank: in compute, the optimizer and waiting for data.
};

/// Records what every stream of every rank does, and can write it as one timeline for Perfetto.
class Tracer {
 public:
  /// A file has the first whole steps that fit in this many spans over all ranks. The profile has all steps.
  static constexpr int64_t kMaxSpans = 500'000;

  /// Starts recording. Rank 0 writes `file` unless that is empty, and fails now if it cannot. Collective.
  Tracer(Timeline& timeline, Communicator& host, Path file);
  Tracer(const Tracer&) = delete;
  Tracer& operator=(const Tracer&) = delete;
  ~Tracer();

  /// Call just after each TrainingLoop::step. Collective.
  void after_step();
  /// Stops, and writes the file if there was a step. The first step is left out of the profile if there are more.
  /// Collective.
  Profile finish();

 private:
  Path partial() const { return file_.string() + ".partial"; }
  void write();
  std::string events() const;

  Timeline& timeline_;
  Communicator& host_;
  Path file_;
  std::optional<File> output_;  // On rank 0.
  int64_t origin_ns_ = 0;
  int64_t steps_ = 0;
  Profile sums_;
  std::vector<std::vector<TimedSpan>> kept_;  // By step.
  int64_t spans_ = 0;
};

/// Of the step that has just ended, which is the last span.
inline Breakdown break_down_step(std::span<const TimedSpan> spans) { return Breakdown::of(spans, spans.back()); }

inline StepTime to_step_time(const Breakdown& step) {
  return {.total = step.total_seconds,
          .matmuls = step[Activity::kMatmul],
          .other_kernels = step[Activity::kKernels],
          .optimizer = step[Activity::kOptimizer],
          .data = step[Activity::kData],
          .communication = step[Activity::kCommunication],
          .offload = step.offload(),
          .idle = step.other()};
}

}  // namespace fsdp::trainer
