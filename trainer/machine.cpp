#include "trainer/machine.h"

#include <sys/resource.h>
#include <sys/sysinfo.h>

#include <algorithm>
#include <fstream>
#include <limits>
#include <string>

#include "platform/job_limits.h"

namespace fsdp::trainer {
namespace {

int64_t unused_system_bytes() {
  std::ifstream file("/proc/meminfo");
  int64_t kib = 0;
  for (std::string word; file >> word;) {
    if (word == "MemAvailable:" && file >> kib) break;
  }
  return kib * 1024;
}

}  // namespace

int64_t host_memory_bytes() {
  struct sysinfo system {};
  if (sysinfo(&system) != 0) return std::numeric_limits<int64_t>::max();
  const auto bytes = [&](uint64_t units) { return static_cast<int64_t>(units * system.mem_unit); };
  return std::min(bytes(system.totalram), read_job_limits().memory_bytes) + bytes(system.totalswap);
}

int64_t rank_memory_bytes(int ranks_on_host) {
  auto bytes = static_cast<rlim_t>(host_memory_bytes() / ranks_on_host);
  for (const auto resource : {RLIMIT_DATA, RLIMIT_AS}) {
    if (rlimit limit{}; getrlimit(resource, &limit) == 0) bytes = std::min(bytes, limit.rlim_cur);
  }
  return static_cast<int64_t>(bytes);
}

int64_t available_memory_bytes() { return std::min(unused_system_bytes(), read_job_limits().unused_memory_bytes); }

}  // namespace fsdp::trainer
