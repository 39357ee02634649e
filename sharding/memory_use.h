#pragma once

#include "fsdp/core/placement.h"
#include "sharding/engine.h"

namespace fsdp {

/// Returns the most that this rank has held so far. It is true of a dry run too, since that has the same pools.
MemoryUse memory_use_of(const Engine& engine);

}  // namespace fsdp
