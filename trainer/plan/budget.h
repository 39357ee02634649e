#pragma once

#include "trainer/plan/dry_run.h"

namespace fsdp::trainer {

/// The plan of the usual strategy, or under --memory-budget that of the fastest that fits, by the run's rates. What the
/// options give stays as it is. If nothing fits, it throws, with the smallest budget that would do.
Plan make_plan(const Run& run);

}  // namespace fsdp::trainer
