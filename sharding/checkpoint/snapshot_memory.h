#pragma once

#include <cstddef>

namespace fsdp {

/// Host memory for one snapshot after another. Touching fresh pages takes several times as long as copying into them,
/// so between snapshots it keeps its pages, unless the system runs short.
class SnapshotMemory {
 public:
  SnapshotMemory() = default;
  SnapshotMemory(const SnapshotMemory&) = delete;
  SnapshotMemory& operator=(const SnapshotMemory&) = delete;
  ~SnapshotMemory() { unmap(); }

  /// Returns uninitialised memory, or null if the system has none.
  std::byte* take(size_t bytes);
  /// Tells the system that the contents are no longer needed, so that it may reclaim the pages.
  void offer_back() const;

 private:
  void unmap();

  void* data_ = nullptr;
  size_t bytes_ = 0;
};

}  // namespace fsdp
