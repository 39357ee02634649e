#pragma once

#include <array>
#include <functional>
#include <span>

#include "sharding/shard_array.h"

namespace fsdp {

enum class Access : uint8_t { kRead, kWrite, kUpdate };

/// An array that Offloader::for_each_chunk passes over, and how it is used. An undefined array has undefined chunks.
struct ArrayAccess {
  ShardArray& array;
  Access access;
};

inline constexpr size_t kMaxChunkedArrays = 5;

/// Enqueues kernels on the elements from `first` on. `chunks` has a tensor for each array.
using ChunkKernels = std::function<void(int64_t first, std::span<const Tensor> chunks)>;

/// Streams arrays in files through a ring of host buffers, in bounded memory. While one chunk is computed on, a thread
/// reads the next and another writes the last.
class DiskPipeline {
 public:
  DiskPipeline(Device& device, Stream& worker, int64_t chunk_numel);

  void for_each_chunk(std::span<const ArrayAccess> arrays, const ChunkKernels& body);

 private:
  struct Slot {
    Tensor memory;
    std::array<Tensor, kMaxChunkedArrays> chunks;
    Event loaded, free;
  };

  Slot& load(std::span<const ArrayAccess> arrays, int64_t first, int64_t numel);
  void write_back(std::span<const ArrayAccess> arrays, int64_t first, Slot& slot);

  Device& device_;
  Stream& worker_;
  int64_t chunk_numel_;
  std::array<Slot, 3> slots_;
  size_t loads_ = 0;
  std::unique_ptr<Stream> reader_, writer_;  // These are last, so that their threads end before the slots.
};

}  // namespace fsdp
