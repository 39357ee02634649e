// Chooses the strategy of a run for the memory that it has.
#pragma once

#include "trainer/plan/dry_run.h"

namespace fsdp::trainer {

/// Returns the plan of the fastest strategy that fits in the run's memory limit, by the run's rates. On the CPU and
/// without --memory-budget, the usual strategy is kept if it fits. What the options give stays as it is. If nothing
/// fits, the result is the smallest plan, which the caller must refuse.
MemoryPlan make_plan(const PlannedRun& run);

/// Says why the result of make_plan does not fit, and what would help.
std::string explain_misfit(const PlannedRun& run, const MemoryPlan& smallest);

}  // namespace fsdp::trainer
