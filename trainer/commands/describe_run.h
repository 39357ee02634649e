#pragma once

#include "trainer/commands/declared_model.h"

namespace fsdp::trainer {

/// The name under which RunState::fixed tells the weights that a run started from, and its value if they were random.
inline constexpr const char* kStartingWeights = "model (its weights)";
inline constexpr const char* kRandomWeights = "random";

/// A run's files, and its options as they take effect, whether they were given or not. It reads all of the data.
RunState describe_run(const TrainOptions& options, const DeclaredModel& declared, const Task& task,
                      const TrainSettings& settings, int64_t keep);

/// Adds what the bits of the result depend on in the job, so that a resumed run can tell of a change.
void describe_job(RunState& state, const TrainOptions& options, const Rank& rank);

}  // namespace fsdp::trainer
