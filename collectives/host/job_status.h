// What the ranks of a job tell each other outside their calls, so that a failure ends the job and only one rank reports
// it.
#pragma once

#include <atomic>
#include <exception>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "collectives/communicator.h"

namespace fsdp {

/// How a rank's work has ended.
enum class Ending : uint8_t {
  kRunning,
  kSuccess,
  kPeerFailure,  // The rank threw a PeerError, because another had failed.
  kFailure,      // The rank threw an error of its own.
};

/// One change in a rank's status, which it sends to all ranks.
struct StatusMessage {
  enum class Kind : uint8_t { kAbort, kStall, kWaitingIn, kEnd, kGiveUp };

  Kind kind = Kind::kAbort;
  std::string reason;                   // Why a rank aborts, or the call that it is waiting in.
  int awaited = Communicator::kNobody;  // The rank that a stalled rank waits for, or nobody once it moves again.
  Ending ending = Ending::kRunning;
  uint64_t sequence_number = 0;  // The sequence number of the call that the rank is waiting in.
};

/// What a process knows of each rank of the job, from the status messages that have reached it. Any thread may use it.
class JobStatus {
 public:
  explicit JobStatus(int ranks) : ranks_(ranks) {}

  /// Records a message from the rank `sender`. Only the first abort counts.
  void apply(int sender, const StatusMessage& message);

  bool aborted() const { return aborted_.load(std::memory_order_acquire); }
  /// After an abort, throws Error if `rank` was the one that aborted, and PeerError otherwise.
  void throw_if_aborted(int rank) const;

  /// The end of the chain of stalled ranks that starts at `rank`. In a circle, that is `rank` itself.
  int trace_stall(int rank) const;

  /// The call that the rank made with this sequence number, if it has lately had to wait in it.
  std::optional<std::string> call_at(int rank, uint64_t sequence_number) const;

  /// Where an exception arose. Only the rank's own process knows.
  void set_site(int rank, std::string_view site);
  std::string site(int rank) const;

  Ending ending(int rank) const;
  /// The lowest rank with this ending, or kNobody.
  int first_with(Ending ending) const;
  /// Whose error to report: the lowest rank that failed by itself, or else the lowest with a PeerError, or else
  /// kNobody.
  int reporter() const;
  /// True once some rank has stopped waiting for the others' endings.
  bool given_up() const { return given_up_; }

 private:
  struct RankState {
    int awaited = Communicator::kNobody;
    Ending ending = Ending::kRunning;
    std::string site;
    std::vector<std::pair<uint64_t, std::string>> calls;  // Calls with their sequence numbers, the oldest first.
  };

  mutable std::mutex mutex_;
  std::vector<RankState> ranks_;
  std::atomic<bool> given_up_ = false;
  std::atomic<bool> aborted_ = false;  // Once it is set, the two below never change.
  int aborting_rank_ = 0;
  std::string abort_reason_;
};

/// What a rank's last exception, or null, says about its work.
struct Verdict {
  explicit Verdict(const std::exception_ptr& error);

  Ending ending = Ending::kSuccess;
  std::string message;
};

}  // namespace fsdp
