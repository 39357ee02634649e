#pragma once

#include "trainer/commands/setup.h"
#include "trainer/plan/dry_run.h"

namespace fsdp::trainer {

/// Plans a run, refuses it if it does not fit, and starts the rank's engine by the plan. Collective.
Plan start_by_plan(Rank& rank, Run run);

}  // namespace fsdp::trainer
