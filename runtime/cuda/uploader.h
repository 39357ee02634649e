#pragma once

#include <cstddef>
#include <deque>
#include <memory>

#include "runtime/stream.h"

namespace fsdp {

struct FreePinned {
  void operator()(std::byte* data) const noexcept;
};

/// Host memory that the GPU copies to and from while the host runs on.
using PinnedMemory = std::unique_ptr<std::byte, FreePinned>;

PinnedMemory allocate_pinned(int64_t bytes);

/// Copies to the device through a ring of pinned slabs, since a copy from ordinary memory may wait for the stream.
/// The ring grows until it holds what the host runs ahead by. Only past kMaxSlabs does the host wait.
class Uploader {
 public:
  static constexpr int64_t kSlabBytes = int64_t{4} << 20;
  static constexpr size_t kMaxSlabs = 64;

  /// The stream must have passed the last upload when this is destroyed.
  void upload(Stream& stream, std::byte* to, const std::byte* from, int64_t bytes);

 private:
  struct Slab {
    PinnedMemory memory;
    Event drained;
  };

  void next_slab(Stream& stream);

  std::deque<Slab> slabs_;  // The oldest slab comes first, and the last is being filled.
  int64_t filled_bytes_ = kSlabBytes;
};

}  // namespace fsdp
