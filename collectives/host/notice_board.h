// What the ranks of a job tell each other outside their calls, so that a failure ends the job and has one author.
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
  kNone,
  kSuccess,
  kEcho,     // With a PeerError.
  kFailure,  // With an error of its own.
};

struct Notice {
  enum class Kind : uint8_t { kAbort, kStall, kTurn, kEnd, kGiveUp };

  Kind kind = Kind::kAbort;
  std::string reason;                   // Of an abort, or the call that a rank is waiting in.
  int awaited = Communicator::kNobody;  // The rank that a stalled rank waits for, or nobody once it moves again.
  Ending ending = Ending::kNone;
  uint64_t turn = 0;  // Of that call.
};

/// The notices that have reached a process. Ranks are those of the job. Any thread may use it.
class NoticeBoard {
 public:
  explicit NoticeBoard(int ranks) : ranks_(ranks) {}

  /// Only the first abort counts.
  void pin(int author, const Notice& notice);

  bool aborted() const { return aborted_.load(std::memory_order_acquire); }
  /// After an abort, throws Error if `rank` was its author and PeerError otherwise.
  void throw_if_aborted(int rank) const;

  /// The end of the chain of stalled ranks that starts at `rank`. In a circle, that is `rank` itself.
  int trace_stall(int rank) const;

  /// The call that the rank made at this turn, if it has lately had to wait in it.
  std::optional<std::string> call_at(int rank, uint64_t turn) const;

  /// Where an exception arose. Only the rank's own process knows.
  void set_site(int rank, std::string_view site);
  std::string site(int rank) const;

  Ending ending(int rank) const;
  /// The lowest rank with this ending, or kNobody.
  int first_with(Ending ending) const;
  /// Whose error to report: the lowest rank that failed by itself, or else the lowest echo, or else kNobody.
  int reporter() const;
  /// Some rank has stopped waiting for the others' endings.
  bool given_up() const { return given_up_; }

 private:
  struct RankState {
    int awaited = Communicator::kNobody;
    Ending ending = Ending::kNone;
    std::string site;
    std::vector<std::pair<uint64_t, std::string>> calls;  // By turn, the oldest first.
  };

  mutable std::mutex mutex_;
  std::vector<RankState> ranks_;
  std::atomic<bool> given_up_ = false;
  std::atomic<bool> aborted_ = false;  // Once it is set, the two below never change.
  int abort_author_ = 0;
  std::string abort_reason_;
};

/// What a rank's last exception, or null, says about its work.
struct Verdict {
  explicit Verdict(const std::exception_ptr& error);

  Ending ending = Ending::kSuccess;
  std::string message;
};

}  // namespace fsdp
