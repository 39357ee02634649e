#pragma once

#include <string>
#include <string_view>

#include "fsdp/nn/group.h"
#include "runtime/tensor.h"

namespace fsdp::nn {

/// The collectives of a Group. Each starts after what the compute stream has so far, and is named in errors by `what`.
struct GroupAccess {
  /// Makes a group of any ranks, such as those from Communicator::split.
  static Group make(std::unique_ptr<Communicator> ranks);

  /// Returns a row for each rank, with its `part`. Compute waits for this call and the next.
  static Tensor all_gather(const Group& group, Context& context, const Tensor& part, std::string_view what);
  /// Sums in place.
  static void all_reduce(const Group& group, Context& context, const Tensor& values, std::string_view what);
  /// Runs beside compute, which must wait for the event before it reads `received` or gives up either tensor.
  [[nodiscard]] static Event send_receive(const Group& group, Context& context, const Tensor& sent, int to,
                                          const Tensor& received, int from, std::string_view what);
  /// Blocks, and fails on all ranks unless they give the same `value`.
  static void require_agreement(const Group& group, std::string_view what, const std::string& value);
};

}  // namespace fsdp::nn
