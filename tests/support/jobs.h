// Jobs on the device under test, and whole copies of their state.
#pragma once

#include "fsdp/job.h"
#include "sharding/job_state.h"
#include "tests/support/ranks.h"
#include "tests/support/state.h"

namespace fsdp::test {

/// Runs `body` on each rank of a new job, with sums in rank order and a timeout on every collective.
inline void run_jobs(int ranks, const std::function<void(Job&)>& body, fsdp_options options = {}) {
  if (device_under_test() == DeviceChoice::kCuda) options.device = {kDLCUDA, -1};
  options.timeout_seconds = 60;
  options.threads = 1;
  options.deterministic = 1;
  Job::run_on_threads(ranks, body, options);
}

/// Opens a job over the ranks of run_ranks, as Job(MPI_Comm) does over processes. It serves the tests that open many
/// jobs in turn, or that watch a job's communicator or its pools.
inline Job open_job(const Rank& rank, const fsdp_options& options = {}) {
  return JobAccess::make(std::make_unique<JobState>(rank.backend, rank.communicator), options);
}

/// Likewise, for the engine's options that only the trainer sets.
inline Job open_engine_job(const Rank& rank, const EngineOptions& options = {}) {
  auto state = std::make_unique<JobState>(rank.backend, rank.communicator);
  state->configure(options);
  return JobAccess::make(std::move(state));
}

/// Converts integers too.
inline State as_floats(const StateDict& dict) {
  State state;
  for (const auto& [name, entry] : dict) {
    const auto take = [&floats = state[name]](auto values) {
      for (const auto value : values) floats.push_back(static_cast<float>(value));
    };
    entry.dtype() == DType::kInt64 ? take(entry.values<int64_t>()) : take(entry.values());
  }
  return state;
}

/// Returns the parameters, each under its first name. Collective, like the next.
inline State weights_of(Job& job) {
  StateDict all = job.full_state_dict(), parameters;
  for (const ShardMetadata::Shard& shard : job.shard_metadata().shards) {
    for (const ShardMetadata::Member& member : shard.members) parameters.insert(all.extract(member.name));
  }
  return as_floats(parameters);
}

inline State gradients_of(Job& job) { return as_floats(job.full_gradients()); }

}  // namespace fsdp::test
