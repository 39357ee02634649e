// The learning rate of each step, and the peak rate and the warm-up that a run gets where its options give none.
#pragma once

#include "fsdp/trainer.h"

namespace fsdp::trainer {

/// A linear warm-up, then a constant rate, the half cosine of PyTorch's CosineAnnealingLR, or a straight line. A decay
/// would reach `min_lr` one step after the last.
struct LrSchedule {
  /// `step` runs from 1 to `steps`.
  double rate(int64_t step, int64_t steps) const;
  /// Returns the kind as --schedule spells it.
  std::string_view name() const;

  Schedule kind = Schedule::kCosine;
  double lr = 1e-3;
  double min_lr = 0;
  int64_t warmup_steps = 0;
  int64_t cooldown_steps = 0;  // Only WSD uses them.
};

/// What a run starts from. The rate that suits random weights wipes out what loaded ones have learned.
enum class StartingWeights : uint8_t { kRandom, kLanguageModel, kImageModel };

/// How a run trains, as far as that decides its usual rate.
struct Method {
  bool adapters = false;
  bool preferences = false;
};

/// Returns the schedule for a run of `steps`. Throws if --min-lr is above the peak rate.
LrSchedule choose_schedule(const TrainOptions& options, StartingWeights weights, Method method, int64_t steps);

/// Returns the log's line on the schedule, which says what was chosen for want of an option in `given`.
std::string describe_schedule(const LrSchedule& schedule, const TrainOptions& given, StartingWeights weights);

}  // namespace fsdp::trainer
