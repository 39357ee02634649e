#pragma once

#include <cstdint>

namespace fsdp::trainer {

/// The most host memory that this machine's processes can have: its RAM and swap, within a container's or a batch
/// job's limit if there is one.
int64_t host_memory_bytes();

/// What each of this machine's ranks can have: an equal share of that, within the limits of `ulimit -d` and `-v`.
int64_t rank_memory_bytes(int ranks_on_host);

/// What of the machine's memory could be had now without swapping.
int64_t available_memory_bytes();

}  // namespace fsdp::trainer
