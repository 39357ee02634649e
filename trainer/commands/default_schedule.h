// The learning rate and the warm-up that a run gets where its options give none.
#pragma once

#include "fsdp/models.h"
#include "trainer/commands/options.h"

namespace fsdp::trainer {

/// What a run starts from. The rate that suits random weights wipes out what loaded ones have learned.
enum class StartingWeights : uint8_t { kRandom, kLanguageModel, kImageModel };

StartingWeights starting_weights(const models::ModelSource& source);

/// Returns the schedule for a run of `steps`. Throws if --min-lr is above the peak rate.
Schedule choose_schedule(const StepOptions& options, StartingWeights weights, int64_t steps);

/// Returns the log's line on the schedule, which says what was chosen for want of an option in `given`.
std::string describe_schedule(const Schedule& schedule, const ScheduleOptions& given, StartingWeights weights);

}  // namespace fsdp::trainer
