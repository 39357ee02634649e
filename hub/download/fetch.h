// Brings what is missing of a model into the Hugging Face cache.
#pragma once

#include "hub/download/snapshot.h"
#include "runtime/log.h"

namespace fsdp {
class JobState;
}  // namespace fsdp

namespace fsdp::hub {

struct Order {
  std::string name;
  models::DownloadOptions options;
  Logger log;
  /// By default it is the one that the cache has for the name, or else the Hub's newest.
  std::string commit;
  /// The Hub is asked even if the cache has all, and the name then stands for its newest commit, or for `commit`.
  bool updates = false;
  /// A snapshot that is of use as it is still gets the files that it lacks, such as a chat template.
  bool completes = true;
  /// It is called at least once a second, and may throw to end the work.
  std::function<void()> poll = [] {};
};

/// Returns a snapshot that is of use for the order's needs. It is whole too, unless the Hub could not be asked.
Snapshot fetch(const Order& order);

/// Returns the commit that fetch() would take, and writes nothing. It is empty if fetch() would fail for want of one.
std::string choose_commit(const Order& order);

/// Fetches one commit for all ranks, once on each host. They keep in touch meanwhile, so the job's timeout never
/// passes. A rank whose model is not from the Hub has no order, and gets nothing. Collective.
std::optional<Snapshot> fetch_together(const JobState& job, std::optional<Order> order);

/// Does the work of ModelSource::find for a job. A run that resumes gives the `commit` that it began with, and gets
/// that snapshot as it is. Collective.
models::ModelSource find_together(const JobState& job, const std::string& name, const models::DownloadOptions& options,
                                  const std::string& commit = {});

}  // namespace fsdp::hub
