// Which calls fold the ranks' parts themselves, and the memory that they receive them in. It needs no CUDA, so that a
// dry run can take the same.
#pragma once

#include <functional>

#include "collectives/collective.h"

namespace fsdp {

class NcclStaging {
 public:
  /// Parts that are to be folded arrive in chunks that fill at most this.
  static constexpr int64_t kChunkBytes = int64_t{32} << 20;
  /// One buffer receives a chunk while the chunk in the other is folded.
  static constexpr int kBuffers = 2;

  NcclStaging(Device& device, Stream& stream, int ranks, bool deterministic)
      : device_(device), stream_(stream), ranks_(ranks), deterministic_(deterministic) {}

  /// True if the ranks exchange their parts of this reduction unreduced, and a kernel of ours folds them. NCCL's own
  /// reductions sum in an order that depends on the machine, round 16-bit sums at every hop, and drop NaNs from a
  /// maximum.
  bool folds(const Collective& collective) const;
  /// How many elements of each rank are folded at once.
  int64_t chunk_numel(DType dtype) const;

  /// Makes room for a call.
  void prepare(const Collective& collective);
  Elements elements(int64_t numel, DType dtype) const { return {block_.data(), numel, dtype}; }
  /// Where all ranks' parts of the chunk with this index arrive, each of `numel` elements.
  Elements chunk_buffer(int64_t index, int64_t numel, DType dtype) const;

 private:
  int64_t bytes_for(const Collective& collective) const;

  Device& device_;
  Stream& stream_;
  int ranks_;
  bool deterministic_;
  Block block_;  // The block is kept, since a new one would come with other communicators' fences.
};

/// Calls `transfer` and then `fold` for each chunk, with the stream on which to enqueue that work. A fold goes on
/// `side`, where it overlaps the next transfer, and ends before a later transfer takes its buffer. All of it is
/// complete once `main` has passed it. `side` may be null if there is one chunk.
using ChunkWork = std::function<void(int64_t chunk, Stream& stream)>;
void pipeline_chunks(int64_t chunks, Stream& main, Stream* side, const ChunkWork& transfer, const ChunkWork& fold);

}  // namespace fsdp
