#include "trainer/machine.h"

#include <malloc.h>
#include <sys/resource.h>

#include <algorithm>
#include <fstream>
#include <optional>
#include <string>

#include "platform/job_limits.h"
#include "runtime/arithmetic.h"

namespace fsdp::trainer {
namespace {

/// Returns the size that follows `key` in a file such as /proc/meminfo.
int64_t read_proc_bytes(const char* path, std::string_view key) {
  std::ifstream file(path);
  int64_t kib = 0;
  for (std::string word; file >> word;) {
    if (word == key && file >> kib) break;
  }
  return kib * 1024;
}

int64_t ram_bytes() { return std::min(read_proc_bytes("/proc/meminfo", "MemTotal:"), read_job_limits().memory_bytes); }

std::optional<int64_t> find_resource_limit(int resource) {
  rlimit limit{};
  if (getrlimit(resource, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return {};
  return static_cast<int64_t>(limit.rlim_cur);
}

}  // namespace

int64_t host_memory_bytes() { return ram_bytes() + read_proc_bytes("/proc/meminfo", "SwapTotal:"); }

int64_t rank_memory_bytes(int ranks_on_host, int threads) {
  constexpr int64_t kUsualStackBytes = int64_t{8} << 20;
  constexpr int64_t kGrainBytes = int64_t{16} << 20;  // The limit must not move with every small allocation.
  const int64_t stack_bytes = (threads - 1) * find_resource_limit(RLIMIT_STACK).value_or(kUsualStackBytes);
  int64_t bytes = ram_bytes() / ranks_on_host;
  if (const auto limit = find_resource_limit(RLIMIT_DATA)) bytes = std::min(bytes, *limit - stack_bytes);
  if (const auto limit = find_resource_limit(RLIMIT_AS)) {
    // Libraries and mapped data count against this limit too.
    const int64_t mapped_bytes = round_up(read_proc_bytes("/proc/self/status", "VmSize:"), kGrainBytes);
    bytes = std::min(bytes, *limit - stack_bytes - mapped_bytes);
  }
  return std::max<int64_t>(bytes, 0);
}

void spare_address_space() {
  if (find_resource_limit(RLIMIT_AS)) mallopt(M_ARENA_MAX, 1);
}

int64_t available_memory_bytes() {
  return std::min(read_proc_bytes("/proc/meminfo", "MemAvailable:"), read_job_limits().unused_memory_bytes);
}

}  // namespace fsdp::trainer
