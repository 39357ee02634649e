#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string_view>
#include <vector>

#include "collectives/host/job_status.h"
#include "collectives/host/link.h"
#include "collectives/options.h"

namespace fsdp {

/// The ranks of a communicator.
struct Group {
  std::vector<int> members;  // The members' ranks in the job.
  int rank = 0;              // This rank's index among the members.

  int size() const { return static_cast<int>(members.size()); }
  /// All ranks of a job.
  static Group whole(int rank, int size);
};

/// One rank's links to the other members of a group.
struct Wiring {
  std::vector<std::unique_ptr<Link>> links;  // Indexed by rank in the group. The link to this rank is null.
  int64_t chunk_bytes = 0;                   // Every member has the same chunk size.
  std::vector<int64_t> hosts;                // An id for each member's host. Empty if all share one host.
};

/// The transport from one rank to the others of its job, which all its communicators share. Any thread may use it.
class Fabric {
 public:
  /// Maps each rank of the job to a word that it has sent.
  using Words = std::map<int, int64_t>;
  /// Takes a word from each rank of the communicator that is being split, and gives every one of them all the words.
  using Gather = std::function<Words(int64_t word)>;

  Fabric(int rank, std::shared_ptr<JobStatus> status) : rank_(rank), status_(std::move(status)) {}
  Fabric(const Fabric&) = delete;
  Fabric& operator=(const Fabric&) = delete;
  virtual ~Fabric() = default;

  int rank() const { return rank_; }

  /// Links one of the groups of a split. They all take part in each `gather`, so each must make the same number.
  virtual Wiring connect(const Group& group, const Gather& gather, const CommunicatorOptions& options) = 0;

  /// See Communicator::share_memory. `group` is that of `gather`, and lies within one host.
  virtual std::shared_ptr<std::byte> share_memory(const Group& group, const Gather& gather, int64_t bytes,
                                                  const CommunicatorOptions& options) = 0;
  /// The name of a rank's host, or nothing if that is this one.
  virtual std::string other_host(int /*rank*/) const { return {}; }

  /// Sends a status message to every rank, without waiting for any.
  void post(const StatusMessage& message);
  void abort(std::string_view reason) noexcept;
  /// See Communicator::note_failure. A failure that follows from the job's abort is not this rank's, and is not noted.
  void note_failure(std::string_view site) noexcept;
  /// Returns the reason, prefixed with the site that note_failure was given.
  std::string locate(std::string_view reason) const;
  /// Says that this rank's work is over, and aborts if it failed.
  void finish(const Verdict& verdict);

  const JobStatus& status() const { return *status_; }
  /// Brings the job's status up to date, and moves messages along.
  virtual void poll() {}

 protected:
  /// Carries a message to the ranks in other processes, which have their own JobStatus.
  virtual void publish(const StatusMessage& /*message*/) {}
  JobStatus& own_status() { return *status_; }

 private:
  int rank_;
  std::shared_ptr<JobStatus> status_;
};

}  // namespace fsdp
