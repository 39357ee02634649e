#pragma once

#include <cstdint>

namespace fsdp::trainer {

/// The most host memory that this machine's processes can have: its RAM and swap, within a container's or a batch
/// job's limit if there is one.
int64_t host_memory_bytes();

/// What a plan may count on for each of this machine's ranks: an equal share of the RAM without swap, within what
/// `ulimit -d` and `-v` leave beside the process's mappings and the stacks of its `threads`.
int64_t rank_memory_bytes(int ranks_on_host, int threads);

/// Under `ulimit -v`, stops malloc from setting 64 MiB of addresses aside for each new thread, which no plan counts.
void spare_address_space();

/// What of the machine's memory could be had now without swapping.
int64_t available_memory_bytes();

}  // namespace fsdp::trainer
