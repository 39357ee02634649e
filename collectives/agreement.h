// Blocking exchanges of text over a host communicator, for what all ranks must agree on.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "collectives/communicator.h"

namespace fsdp {

/// Every rank gets the root's text.
std::string broadcast_text(Communicator& host, std::string text, int root, std::string_view label);

/// Fails on all ranks unless each has rank 0's `value`, and shows the two that differ. Ranks that start from different
/// options or files would otherwise train on, to a wrong result.
void require_agreement(Communicator& host, std::string_view what, const std::string& value);

/// One rank's error message, as all ranks learn of it.
struct Complaint {
  int rank;
  std::string text;
  bool unanimous;  // Every rank had a complaint, though the texts may differ.

  /// The text, with the rank unless all had a complaint.
  std::string describe() const;
};

/// Returns, on every rank, the complaint of the lowest rank that has one, or nothing if no rank has.
std::optional<Complaint> first_complaint(Communicator& host, const std::optional<std::string>& own,
                                         std::string_view label);

/// Runs `action`, which must not communicate. If it throws on any rank, all throw the same Error, which names that
/// rank unless all failed. The job is not aborted, so a caller may catch that and go on.
void together(Communicator& host, std::string_view label, const std::function<void()>& action);

}  // namespace fsdp
