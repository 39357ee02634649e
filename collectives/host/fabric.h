#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string_view>
#include <vector>

#include "collectives/host/link.h"
#include "collectives/host/notice_board.h"
#include "collectives/options.h"

namespace fsdp {

/// The ranks of a communicator.
struct Group {
  std::vector<int> members;  // Their ranks in the job.
  int rank = 0;              // This one's place among them.

  int size() const { return static_cast<int>(members.size()); }
  /// All ranks of a job.
  static Group whole(int rank, int size);
};

/// One rank's links to the other members of a group.
struct Wiring {
  std::vector<std::unique_ptr<Link>> links;  // By rank in the group. Its own is null.
  int64_t chunk_bytes = 0;                   // The same for every member.
  std::vector<int64_t> nodes;                // A name for that of each member. Empty if there is only one.
};

/// One rank's way to the others of its job, which all its communicators share. Any thread may use it.
class Fabric {
 public:
  /// By rank in the job.
  using Words = std::map<int, int64_t>;
  /// Takes a word from each rank of the communicator that is being split, and gives every one of them all the words.
  using Gather = std::function<Words(int64_t word)>;

  Fabric(int rank, std::shared_ptr<NoticeBoard> board) : rank_(rank), board_(std::move(board)) {}
  Fabric(const Fabric&) = delete;
  Fabric& operator=(const Fabric&) = delete;
  virtual ~Fabric() = default;

  int rank() const { return rank_; }

  /// Links one of the groups of a split. They all take part in each `gather`, so each must make the same number.
  virtual Wiring connect(const Group& group, const Gather& gather, const CommunicatorOptions& options) = 0;

  /// See Communicator::share_memory. `group` is that of `gather`, and lies within one node.
  virtual std::shared_ptr<std::byte> share_memory(const Group& group, const Gather& gather, int64_t bytes,
                                                  const CommunicatorOptions& options) = 0;
  /// The name of a rank's host, or nothing if that is this one.
  virtual std::string other_host(int /*rank*/) const { return {}; }

  /// Tells every rank, without waiting for any.
  void post(const Notice& notice);
  void abort(std::string_view reason) noexcept;
  /// See Communicator::note_failure. A failure that follows from the job's abort is not this rank's, and is not noted.
  void note_failure(std::string_view site) noexcept;
  /// The reason, after the site that was noted.
  std::string locate(std::string_view reason) const;
  /// Says that this rank's work is over, and aborts if it failed.
  void finish(const Verdict& verdict);

  const NoticeBoard& board() const { return *board_; }
  /// Brings the board up to date, and moves messages along.
  virtual void poll() {}

 protected:
  /// Carries a notice to the ranks that do not share the board.
  virtual void publish(const Notice& /*notice*/) {}
  NoticeBoard& own_board() { return *board_; }

 private:
  int rank_;
  std::shared_ptr<NoticeBoard> board_;
};

}  // namespace fsdp
