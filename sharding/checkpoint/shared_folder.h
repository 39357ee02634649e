#pragma once

#include <optional>

#include "collectives/communicator.h"
#include "io/file.h"

namespace fsdp {

/// The lowest rank that cannot see what rank 0 writes to `folder`, if there is one. The folder exists on rank 0, and is
/// left as it was. Collective.
std::optional<int> first_rank_outside(const Path& folder, Communicator& host);

}  // namespace fsdp
