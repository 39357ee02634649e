#include "platform/job_limits.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <fstream>
#include <string>
#include <vector>

namespace fsdp {
namespace {

/// The folders of the process's group and of those above it. `controller` is empty for v2. In a container only the last
/// of them may exist, since the container's own group is mounted as the root.
std::vector<Path> control_group_folders(const Path& root, const std::string& controller) {
  std::vector<Path> folders;
  std::ifstream groups(root / "proc/self/cgroup");
  // A line is a number, a list of controllers with commas, and a path, all joined by colons.
  for (std::string number, controllers, path;
       std::getline(groups, number, ':') && std::getline(groups, controllers, ':') && std::getline(groups, path);) {
    if (("," + controllers + ",").find("," + controller + ",") == std::string::npos) continue;
    for (Path group = Path(path).relative_path();; group = group.parent_path()) {
      folders.push_back(root / "sys/fs/cgroup" / controllers / group);
      if (group.empty()) break;
    }
  }
  return folders;
}

/// The number after `key` in a memory.stat, or 0.
int64_t memory_statistic(const Path& folder, std::string_view key) {
  std::ifstream file(folder / "memory.stat");
  int64_t value = 0;
  for (std::string word; file >> word;) {
    if (word == key && file >> value) break;
  }
  return value;
}

}  // namespace

// Where there is no limit, v2's files say "max", which fails to be read as a number. v1 has -1 for the quota, and a
// vast number for the memory.
JobLimits read_job_limits(const Path& root) {
  JobLimits limits;
  const auto limit_cores = [&](double quota, double period) {
    if (quota > 0 && period > 0) limits.cores = std::min(limits.cores, quota / period);
  };
  const auto limit_memory = [&](const Path& folder, const char* limit_file, std::string_view used_key) {
    int64_t bytes = 0;
    if (!(std::ifstream(folder / limit_file) >> bytes)) return;
    limits.memory_bytes = std::min(limits.memory_bytes, bytes);
    limits.unused_memory_bytes = std::min(limits.unused_memory_bytes, bytes - memory_statistic(folder, used_key));
  };
  double quota = 0, period = 0;
  for (const Path& folder : control_group_folders(root, "")) {
    if (std::ifstream(folder / "cpu.max") >> quota >> period) limit_cores(quota, period);
    limit_memory(folder, "memory.max", "anon");
  }
  for (const Path& folder : control_group_folders(root, "cpu")) {
    if (std::ifstream(folder / "cpu.cfs_quota_us") >> quota && std::ifstream(folder / "cpu.cfs_period_us") >> period) {
      limit_cores(quota, period);
    }
  }
  for (const Path& folder : control_group_folders(root, "memory")) {
    limit_memory(folder, "memory.limit_in_bytes", "total_rss");
  }
  return limits;
}

int cores_within_quota(int cores, int ranks_on_host, const JobLimits& limits) {
  return std::max(1, static_cast<int>(std::min<double>(cores, limits.cores / ranks_on_host)));
}

int default_threads(int cores, int ranks_on_host) {
  const int most = cores_within_quota(cores, ranks_on_host);
  const char* value = std::getenv("OMP_NUM_THREADS");
  const std::string_view text = value == nullptr ? "" : value;
  int wanted = 0;  // The variable may be a list, whose first number is for the outermost loops.
  std::from_chars(text.data(), text.data() + text.size(), wanted);
  return wanted > 0 ? std::min(wanted, most) : most;
}

}  // namespace fsdp
