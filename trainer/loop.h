#pragma once

#include <optional>

#include "data/sample_order.h"
#include "fsdp/trainer.h"
#include "nn/fully_shard.h"
#include "trainer/dealer.h"
#include "trainer/schedule.h"
#include "trainer/task.h"
#include "trainer/training_modes.h"

namespace fsdp::trainer {

/// The options of a run as they take effect, with nothing left to choose.
struct TrainSettings {
  int64_t steps = 1;
  int64_t global_batch = 1;
  int64_t micro_batch = 1;
  UpdateRule rule = AdamW{};  // Its weight decay applies to matrices only, and its rate comes from the schedule.
  AdamW beside_muon;
  LrSchedule schedule;
  float clip = 0;  // 0 is off.
  uint64_t seed = 0;
  bool shuffle = true;
  bool scale_loss = false;
  /// The micro-batches of a step whose samples are packed. By default they are as many as it would have otherwise.
  std::optional<int64_t> packed_parts;
  int64_t eval_every = 0;             // With 0, a run validates only at its start and its end.
  std::optional<int64_t> last_batch;  // The samples of the last step, if the epochs end before it is full.
};

/// How far a run has come, beside its weights and its optimizer. Random numbers follow from this and the seed.
struct Position {
  int64_t samples = 0;  // Taken so far, over all epochs.
  std::optional<LossScaler::State> loss_scale;
};

data::SampleOrder order_samples(const Task& task, const TrainSettings& settings);

/// Takes steps, with gradient accumulation. Micro-batch j of a step goes to rank j mod W, gradients are summed in that
/// order, and the loss is divided by the step's count of targets. No number depends on W, so neither does any bit of
/// the result.
class TrainingLoop {
 public:
  /// The task's model is sharded in `context`, whose job sums gradients and has no optimizer yet.
  TrainingLoop(nn::JobContext& context, Task task, TrainSettings settings);

  /// Collective. `number` counts from 1. A step without targets has a loss of 0, and changes no weight and no moment.
  /// Nor does one whose scaled gradients overflow. Otherwise a loss or a gradient that is not finite throws Diverged.
  /// A damaged sample throws BadData on all ranks, before any weight has changed.
  StepMetrics step(int64_t number);

  void set_global_batch(int64_t samples) { settings_.global_batch = samples; }
  Position position() const;
  void restore(const Position& position);

 private:
  /// Trains on the next `count` samples, and fills in the loss and the norm.
  void update(StepMetrics& metrics, int64_t count);

  nn::JobContext& context_;
  JobState& job_;
  Task task_;
  TrainingModes modes_;
  TrainSettings settings_;
  data::SampleOrder order_;
  Dealer dealer_;
  std::optional<LossScaler> scaler_;
  int64_t samples_taken_ = 0;
};

/// Returns the most that the pools of any rank hold. Collective.
int64_t peak_bytes_of_any_rank(Engine& engine);

/// Shows `visit` this rank's batches of all the data, under NoGrad and in eval mode. Collective, as is its BadData.
void for_each_batch(nn::JobContext& context, const detail::BoundObjective& objective, const Dataset& data,
                    int64_t micro_batch, const std::function<void(const Samples&, const Batch&)>& visit);

/// Scores all of the data, without dropout and with batch norm's running statistics. Collective, as is its BadData.
Evaluation evaluate(nn::JobContext& context, const detail::BoundObjective& objective, const Dataset& data,
                    int64_t micro_batch);

}  // namespace fsdp::trainer
