// The planner's sentences, for the log and for errors.
#pragma once

#include "trainer/plan/dry_run.h"

namespace fsdp::trainer {

/// "1.20 GiB of parameters, 48 MiB of activations and ...".
std::string list_parts(const MemoryUse::Place& place);

/// A size as an option takes it, rounded up: "700KiB" or "1536MiB".
std::string as_size_option(int64_t bytes);

/// Names the run's memory limit: "a budget of 1.00 GiB", or "73.4 GiB of a rank's 79.0 GiB of GPU memory".
std::string describe_limit(const PlannedRun& run);

/// The log's line about what the planner chose.
std::string describe_choice(const PlannedRun& run, const MemoryPlan& plan);

}  // namespace fsdp::trainer
