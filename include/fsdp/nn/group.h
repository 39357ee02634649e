#pragma once

#include <memory>

#include "fsdp/core/internal.h"

namespace fsdp::nn {

/// Ranks whose layers exchange small tensors in the middle of forward and backward. A cheap handle.
/// It has a communicator of its own, so that these never queue behind a unit's gather or reduction.
class Group {
 public:
  /// This rank alone. JobContext::group makes the others.
  Group() = default;

  int rank() const;
  int size() const;

 private:
  friend struct GroupAccess;

  std::shared_ptr<Communicator> ranks_;
};

}  // namespace fsdp::nn
