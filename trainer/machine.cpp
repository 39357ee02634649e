#include "trainer/machine.h"

#include <sys/resource.h>
#include <sys/sysinfo.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <limits>
#include <string>

namespace fsdp::trainer {
namespace {

/// The value after `key` in a file of such lines, or 0.
int64_t look_up(const std::string& path, std::string_view key) {
  std::ifstream file(path);
  int64_t value = 0;
  for (std::string word; file >> word;) {
    if (word == key && file >> value) break;
  }
  return value;
}

/// The tightest limit of this process's control group and those above it, or the least room that one leaves.
int64_t control_group_limit(bool less_used) {
  int64_t limit = std::numeric_limits<int64_t>::max();
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    if (!line.starts_with("0::/")) continue;
    for (std::filesystem::path group = line.substr(3);; group = group.parent_path()) {
      int64_t bytes = 0;  // Where there is no limit the file says "max", and reading it fails.
      const std::string folder = "/sys/fs/cgroup" + group.string();
      if (std::ifstream(folder + "/memory.max") >> bytes) {
        limit = std::min(limit, bytes - (less_used ? look_up(folder + "/memory.stat", "anon") : 0));
      }
      if (!group.has_relative_path()) break;
    }
  }
  return limit;
}

}  // namespace

int64_t host_memory_bytes() {
  struct sysinfo system {};
  if (sysinfo(&system) != 0) return std::numeric_limits<int64_t>::max();
  const auto bytes = [&](uint64_t units) { return static_cast<int64_t>(units * system.mem_unit); };
  return std::min(bytes(system.totalram), control_group_limit(false)) + bytes(system.totalswap);
}

int64_t rank_memory_bytes(int ranks_on_host) {
  auto bytes = static_cast<rlim_t>(host_memory_bytes() / ranks_on_host);
  for (const auto resource : {RLIMIT_DATA, RLIMIT_AS}) {
    if (rlimit limit{}; getrlimit(resource, &limit) == 0) bytes = std::min(bytes, limit.rlim_cur);
  }
  return static_cast<int64_t>(bytes);
}

int64_t available_memory_bytes() {
  return std::min(look_up("/proc/meminfo", "MemAvailable:") * 1024, control_group_limit(true));
}

}  // namespace fsdp::trainer
