#include "trainer/machine.h"

#include <malloc.h>
#include <sys/resource.h>

#include <algorithm>
#include <fstream>
#include <map>
#include <optional>
#include <string>

#include "fsdp/core/format.h"
#include "platform/job_limits.h"
#include "platform/plugin.h"
#include "runtime/arithmetic.h"
#include "runtime/check.h"
#include "sharding/job_state.h"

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

void require_host_memory(const JobState& job, int64_t bytes, std::string_view what, std::string_view remedy) {
  const int ranks = job.topology().local_size;
  const int64_t available = host_memory_bytes();
  require(bytes <= available / ranks, "{} {} of host memory{}, which is more than this machine's {} can hold. {}", what,
          format_bytes(bytes), ranks > 1 ? fmt::format(" on each of {} ranks", ranks) : "", format_bytes(available),
          remedy);
}

std::optional<GpuShare> least_gpu_share(const JobState& job) {
  if (job.device().space() == Space::kHost) return std::nullopt;
  Communicator& host = job.host();
  std::vector<GpuInfo> gpus(host.size(), load_cuda_plugin().describe_gpu(job.device().ordinal()));
  constexpr int64_t kBytes = sizeof(GpuInfo);
  const Tensor all = Tensor::borrow(gpus.data(), host.size() * kBytes, DType::kUInt8);
  host.all_gather(all, all.slice(host.rank() * kBytes, kBytes), "the memory of each rank's GPU").wait();
  std::map<uint64_t, int64_t> users;
  for (const GpuInfo& gpu : gpus) ++users[gpu.identity];
  GpuShare least{.total_bytes = Budget::kUnlimited, .free_bytes = Budget::kUnlimited, .has_bf16 = true};
  for (const GpuInfo& gpu : gpus) {
    least.total_bytes = std::min(least.total_bytes, gpu.total_bytes / users[gpu.identity]);
    least.free_bytes = std::min(least.free_bytes, gpu.free_bytes / users[gpu.identity]);
    least.has_bf16 = least.has_bf16 && gpu.has_bf16;
  }
  return least;
}

}  // namespace fsdp::trainer
