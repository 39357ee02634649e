// A plan in words, and in JSON.
#pragma once

#include "trainer/plan/dry_run.h"

namespace fsdp::trainer {

/// "1.20 GiB of parameters, 48 MiB of activations and ...".
std::string list_parts(const MemoryUse::Place& place);

/// A size as an option takes it, rounded up: "700KiB" or "1536MiB".
std::string as_size_option(int64_t bytes);

/// Names the run's memory limit: "a budget of 1.00 GiB", or "73.4 GiB of a rank's 79.0 GiB of GPU memory".
std::string describe_limit(const Run& run);

/// The log's line about what the planner chose.
std::string describe_choice(const Run& run, const Plan& plan);

/// Times are left out unless `timed`.
std::string plan_as_text(const Run& run, const Plan& plan, const StepCost& cost, std::string_view model, bool timed);
std::string plan_as_json(const Run& run, const Plan& plan, const StepCost& cost, bool timed);

}  // namespace fsdp::trainer
