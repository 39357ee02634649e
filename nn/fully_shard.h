// What private code may know of the engine behind sharded modules.
#pragma once

#include "nn/module_access.h"
#include "sharding/job_state.h"

namespace fsdp::nn {

inline Engine& engine_of(const JobContext& context) { return JobAccess::state(context.job()).engine(); }

}  // namespace fsdp::nn
