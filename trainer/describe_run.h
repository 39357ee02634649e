#pragma once

#include "trainer/declared_model.h"

namespace fsdp::trainer {

/// The name under which RunState::fixed tells the weights that a run started from, and its value if they were random.
inline constexpr const char* kStartingWeights = "model (its weights)";
inline constexpr const char* kRandomWeights = "random";

/// Returns a run's files, its options as they take effect, whether they were given or not, and what else in the job the
/// bits of its result depend on. It reads all of the weights and the data, so rank 0 alone calls it.
/// `earlier_files` are the names of the model's files in the run that this one continues, if any.
RunState describe_run(const JobState& job, const TrainOptions& options, const DeclaredModel& declared, const Task& task,
                      const TrainSettings& settings, int64_t keep, const std::set<std::string>& earlier_files);

}  // namespace fsdp::trainer
