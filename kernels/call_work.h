// What timelines and profilers are told about a kernel.
#pragma once

#include "kernels/calls.h"
#include "runtime/work.h"

namespace fsdp::kernels::call {

const char* name_of(const Any& call);

/// `bytes` are those of its tensors.
Work work_of(const Any& call, int64_t bytes);

}  // namespace fsdp::kernels::call
