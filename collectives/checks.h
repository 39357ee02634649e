#pragma once

#include "collectives/communicator.h"
#include "kernels/selftest/bench.h"

namespace fsdp::selftest {

/// Returns a check of each collective on `ranks`. A collective's rate counts the bytes of its whole buffer.
std::vector<Check> collective_checks(Communicator& ranks);

}  // namespace fsdp::selftest
