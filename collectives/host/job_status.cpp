#include "collectives/host/job_status.h"

#include <algorithm>

#include "runtime/check.h"

namespace fsdp {

void JobStatus::apply(int sender, const StatusMessage& message) {
  const std::scoped_lock lock(mutex_);
  switch (message.kind) {
    case StatusMessage::Kind::kStall: ranks_[sender].awaited = message.awaited; break;
    case StatusMessage::Kind::kWaitingIn: {
      constexpr size_t kRemembered = 16;  // This is more than a rank has communicators to wait in.
      auto& calls = ranks_[sender].calls;
      if (calls.size() == kRemembered) calls.erase(calls.begin());
      calls.emplace_back(message.sequence_number, message.reason);
      break;
    }
    case StatusMessage::Kind::kEnd: ranks_[sender].ending = message.ending; break;
    case StatusMessage::Kind::kGiveUp: given_up_ = true; break;
    case StatusMessage::Kind::kAbort:
      if (aborted()) break;
      aborting_rank_ = sender;
      abort_reason_ = message.reason;
      aborted_.store(true, std::memory_order_release);
  }
}

void JobStatus::throw_if_aborted(int rank) const {
  if (!aborted()) return;
  if (rank == aborting_rank_) throw Error(abort_reason_);
  throw PeerError(fmt::format("rank {} reports: {}", aborting_rank_, abort_reason_));
}

int JobStatus::trace_stall(int rank) const {
  const std::scoped_lock lock(mutex_);
  int last = rank;
  for (size_t hops = 0; hops < ranks_.size(); ++hops) {
    if (ranks_[last].awaited == Communicator::kNobody) return last;
    last = ranks_[last].awaited;
  }
  return rank;
}

Ending JobStatus::ending(int rank) const {
  const std::scoped_lock lock(mutex_);
  return ranks_[rank].ending;
}

std::optional<std::string> JobStatus::call_at(int rank, uint64_t sequence_number) const {
  const std::scoped_lock lock(mutex_);
  for (const auto& [its_number, call] : ranks_[rank].calls) {
    if (its_number == sequence_number) return call;
  }
  return std::nullopt;
}

void JobStatus::set_site(int rank, std::string_view site) {
  const std::scoped_lock lock(mutex_);
  ranks_[rank].site = site;
}

std::string JobStatus::site(int rank) const {
  const std::scoped_lock lock(mutex_);
  return ranks_[rank].site;
}

int JobStatus::first_with(Ending ending) const {
  const std::scoped_lock lock(mutex_);
  const auto found = std::ranges::find(ranks_, ending, &RankState::ending);
  return found == ranks_.end() ? Communicator::kNobody : static_cast<int>(found - ranks_.begin());
}

int JobStatus::reporter() const {
  const int failed = first_with(Ending::kFailure);
  return failed != Communicator::kNobody ? failed : first_with(Ending::kPeerFailure);
}

Verdict::Verdict(const std::exception_ptr& error) {
  if (!error) return;
  ending = Ending::kFailure;
  try {
    std::rethrow_exception(error);
  } catch (const PeerError& peer_error) {
    ending = Ending::kPeerFailure;
    message = peer_error.what();
  } catch (const std::exception& failure) {
    message = failure.what();
  } catch (...) {
    message = "an exception of unknown type was thrown";
  }
}

}  // namespace fsdp
