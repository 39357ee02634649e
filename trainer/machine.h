#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace fsdp {
class JobState;
}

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

/// Throws if this host's ranks cannot each have `bytes` of its memory, for `what`. Without this check the system would
/// promise the memory, and kill a process when it is touched.
void require_host_memory(const JobState& job, int64_t bytes, std::string_view what, std::string_view remedy);

/// What a rank has of its GPU. Ranks that use the same GPU get equal parts of its memory.
struct GpuShare {
  int64_t total_bytes = 0, free_bytes = 0;
  bool has_bf16 = false;
};

/// Returns the least that any rank has of its GPU, or nothing on the CPU. Collective.
std::optional<GpuShare> least_gpu_share(const JobState& job);

}  // namespace fsdp::trainer
