#pragma once

#include "collectives/host/exchange.h"
#include "collectives/host/reducer.h"

namespace fsdp {

/// Carries out a collective on host memory, on the calling thread. In a reduction every pair of ranks talks
/// directly, so that sums can be formed in rank order, unless it is by hosts.
void run_collective(const Collective& collective, Exchange& exchange, Reducer& reducer);

}  // namespace fsdp
