#pragma once

#include <array>
#include <functional>
#include <span>

#include "sharding/store.h"

namespace fsdp {

enum class Access : uint8_t { kRead, kWrite, kUpdate };

/// One of the stores that a sweep passes over. It may be undefined, and its tensors then are too.
struct Swept {
  Store& store;
  Access access;
};

inline constexpr size_t kMaxSwept = 5;

/// Enqueues kernels on the elements from `first` on. `chunks` has a tensor for each store.
using SweepBody = std::function<void(int64_t first, std::span<const Tensor> chunks)>;

/// Passes over stores in files, in bounded memory. While one chunk is computed on, a thread reads the next and another
/// writes the last.
class FileSweeper {
 public:
  FileSweeper(Device& device, Stream& worker, int64_t chunk_numel);

  void sweep(std::span<const Swept> stores, const SweepBody& body);

 private:
  struct Slot {
    Tensor memory;
    std::array<Tensor, kMaxSwept> chunks;
    Event loaded, free;
  };

  Slot& load(std::span<const Swept> stores, int64_t first, int64_t numel);
  void write_back(std::span<const Swept> stores, int64_t first, Slot& slot);

  Device& device_;
  Stream& worker_;
  int64_t chunk_numel_;
  std::array<Slot, 3> slots_;
  size_t turn_ = 0;
  std::unique_ptr<Stream> reader_, writer_;  // Last, so that their threads end before the slots.
};

}  // namespace fsdp
