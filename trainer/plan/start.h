#pragma once

#include "trainer/plan/dry_run.h"

namespace fsdp::trainer {

/// Plans a run, refuses it if it does not fit, and starts the rank's engine by the plan. Collective.
MemoryPlan start_by_plan(JobState& job, PlannedRun run);

}  // namespace fsdp::trainer
