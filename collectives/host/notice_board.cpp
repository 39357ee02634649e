#include "collectives/host/notice_board.h"

#include <algorithm>

#include "runtime/check.h"

namespace fsdp {

void NoticeBoard::pin(int author, const Notice& notice) {
  const std::scoped_lock lock(mutex_);
  switch (notice.kind) {
    case Notice::Kind::kStall: ranks_[author].awaited = notice.awaited; break;
    case Notice::Kind::kTurn: {
      constexpr size_t kRemembered = 16;  // More than a rank has communicators to wait in.
      auto& calls = ranks_[author].calls;
      if (calls.size() == kRemembered) calls.erase(calls.begin());
      calls.emplace_back(notice.turn, notice.reason);
      break;
    }
    case Notice::Kind::kEnd: ranks_[author].ending = notice.ending; break;
    case Notice::Kind::kGiveUp: given_up_ = true; break;
    case Notice::Kind::kAbort:
      if (aborted()) break;
      abort_author_ = author;
      abort_reason_ = notice.reason;
      aborted_.store(true, std::memory_order_release);
  }
}

void NoticeBoard::throw_if_aborted(int rank) const {
  if (!aborted()) return;
  if (rank == abort_author_) throw Error(abort_reason_);
  throw PeerError(fmt::format("rank {} reports: {}", abort_author_, abort_reason_));
}

int NoticeBoard::trace_stall(int rank) const {
  const std::scoped_lock lock(mutex_);
  int last = rank;
  for (size_t hops = 0; hops < ranks_.size(); ++hops) {
    if (ranks_[last].awaited == Communicator::kNobody) return last;
    last = ranks_[last].awaited;
  }
  return rank;
}

Ending NoticeBoard::ending(int rank) const {
  const std::scoped_lock lock(mutex_);
  return ranks_[rank].ending;
}

std::optional<std::string> NoticeBoard::call_at(int rank, uint64_t turn) const {
  const std::scoped_lock lock(mutex_);
  for (const auto& [its_turn, call] : ranks_[rank].calls) {
    if (its_turn == turn) return call;
  }
  return std::nullopt;
}

void NoticeBoard::set_site(int rank, std::string_view site) {
  const std::scoped_lock lock(mutex_);
  ranks_[rank].site = site;
}

std::string NoticeBoard::site(int rank) const {
  const std::scoped_lock lock(mutex_);
  return ranks_[rank].site;
}

int NoticeBoard::first_with(Ending ending) const {
  const std::scoped_lock lock(mutex_);
  const auto found = std::ranges::find(ranks_, ending, &RankState::ending);
  return found == ranks_.end() ? Communicator::kNobody : static_cast<int>(found - ranks_.begin());
}

int NoticeBoard::reporter() const {
  const int failed = first_with(Ending::kFailure);
  return failed != Communicator::kNobody ? failed : first_with(Ending::kEcho);
}

Verdict::Verdict(const std::exception_ptr& error) {
  if (!error) return;
  ending = Ending::kFailure;
  try {
    std::rethrow_exception(error);
  } catch (const PeerError& echo) {
    ending = Ending::kEcho;
    message = echo.what();
  } catch (const std::exception& failure) {
    message = failure.what();
  } catch (...) {
    message = "an exception of unknown type was thrown";
  }
}

}  // namespace fsdp
