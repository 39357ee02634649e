#pragma once

#include <span>
#include <vector>

#include "sharding/spec.h"

namespace fsdp {

/// Predicts which units come next, from calls alone, so that every rank prefetches the same ones.
///
/// Forward is expected to enter units as the last forward did. Backward is expected to enter them in the reverse of
/// the order in which that forward left them, which puts an outer unit before those nested in it.
class AccessOrder {
 public:
  /// Notes that `unit` is acquired, and returns those expected after it. Recomputation is no part of either order, and
  /// gets what backward expects next.
  std::span<const UnitId> enter(UnitId unit, Phase phase);
  void leave_forward(UnitId unit) { left_.push_back(unit); }

  /// Ends a forward or backward pass. The first backward entry ends a forward pass too.
  void finish_pass();

  /// The units that the next forward pass is expected to enter.
  std::span<const UnitId> forward() const { return forward_; }

 private:
  std::vector<UnitId> entered_, left_;      // The units that this forward pass has entered and left.
  std::vector<UnitId> forward_, backward_;  // The predicted order of each pass.
  size_t cursor_ = 0;                       // The position in the prediction for this pass.
};

}  // namespace fsdp
