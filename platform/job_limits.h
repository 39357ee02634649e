// What a container or a batch system lets a job use of its host.
#pragma once

#include <cstdint>
#include <limits>

#include "io/file.h"

namespace fsdp {

/// The tightest limits of a process's control groups and of those above them, in cgroup v1 or v2.
struct JobLimits {
  double cores = std::numeric_limits<double>::infinity();  // The CPU quota, in seconds of CPU time for each second.
  int64_t memory_bytes = std::numeric_limits<int64_t>::max();
  int64_t unused_memory_bytes = std::numeric_limits<int64_t>::max();  // Cached files count as unused.
};

/// Reads this process's limits from proc/ and sys/ under `root`.
JobLimits read_job_limits(const Path& root = "/");

/// Returns how many of its `cores` a rank can keep busy, when the host's ranks share the CPU quota. It is at least 1.
int cores_within_quota(int cores, int ranks_on_host, const JobLimits& limits = read_job_limits());

/// Returns the threads of a rank that is given no number: its cores within the quota, or OMP_NUM_THREADS if that is
/// less.
int default_threads(int cores, int ranks_on_host);

}  // namespace fsdp
