#pragma once

#include <functional>
#include <memory>
#include <span>

#include "collectives/collective.h"
#include "collectives/nccl/handle.h"
#include "collectives/nccl/staging.h"
#include "runtime/cuda/cuda_device.h"

namespace fsdp {

/// Turns each kind of call into NCCL's. A call is complete when `stream` has passed it.
class NcclOperations {
 public:
  NcclOperations(CudaDevice& device, Stream& stream, NcclHandle& handle, const Communicator& group, bool deterministic)
      : device_(device),
        stream_(stream),
        handle_(handle),
        rank_(group.rank()),
        size_(group.size()),
        staging_(device, stream, size_, deterministic) {}

  void enqueue(const Collective& collective);

 private:
  struct Transfer {
    enum class Direction : uint8_t { kSend, kReceive } direction;
    Elements elements;
    int peer;
  };

  void all_gather(const Elements& full, const Elements& shard);
  void broadcast(const Elements& values, int root);
  void send_receive(const Collective& collective);
  void all_reduce(const Collective& collective);
  void all_reduce_in_order(const Collective& collective);
  void reduce_scatter(const Collective& collective);
  void reduce_scatter_in_order(const Collective& collective);

  /// Enqueues the transfer that brings the ranks' parts of one chunk into `all`. The chunk starts at element `first`.
  using ChunkTransfer = std::function<void(const Elements& all, int64_t first)>;
  /// Folds the ranks' parts into the call's output, each chunk while the next one travels.
  void fold_in_chunks(const Collective& collective, const Elements& own_part, const ChunkTransfer& transfer);

  /// Issues the transfers as one NCCL group, so that no transfer waits for another.
  void exchange(std::span<const Transfer> transfers);

  CudaDevice& device_;
  Stream& stream_;
  NcclHandle& handle_;
  int rank_;
  int size_;
  NcclStaging staging_;
  /// The first call of several chunks makes this stream. It is last, so that its work ends before the staging goes.
  std::unique_ptr<Stream> fold_stream_;
};

}  // namespace fsdp
