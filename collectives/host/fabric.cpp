#include "collectives/host/fabric.h"

#include <numeric>

namespace fsdp {

Group Group::whole(int rank, int size) {
  Group group{std::vector<int>(size), rank};
  std::iota(group.members.begin(), group.members.end(), 0);
  return group;
}

void Fabric::post(const StatusMessage& message) {
  status_->apply(rank_, message);
  publish(message);
}

void Fabric::abort(std::string_view reason) noexcept {
  try {
    if (!status_->aborted()) post({.kind = StatusMessage::Kind::kAbort, .reason = locate(reason)});
  } catch (const std::exception&) {
    return;  // Ranks that cannot be told will reach their timeout.
  }
}

void Fabric::note_failure(std::string_view site) noexcept {
  if (!status_->aborted()) status_->set_site(rank_, site);
}

std::string Fabric::locate(std::string_view reason) const {
  const std::string site = status_->site(rank_);
  return site.empty() ? std::string(reason) : site + ": " + std::string(reason);
}

void Fabric::finish(const Verdict& verdict) {
  if (verdict.ending != Ending::kSuccess) abort(verdict.message);
  post({.kind = StatusMessage::Kind::kEnd, .ending = verdict.ending});
}

}  // namespace fsdp
