// A plan in words, and in JSON.
#pragma once

#include "trainer/plan/dry_run.h"

namespace fsdp::trainer {

/// "1.20 GiB of parameters, 48 MiB of activations and ...".
std::string list_parts(const MemoryUse::Place& place);

/// Times are left out unless `timed`.
std::string plan_as_text(const Run& run, const Plan& plan, std::string_view model, bool timed);
std::string plan_as_json(const Run& run, const Plan& plan, bool timed);

}  // namespace fsdp::trainer
