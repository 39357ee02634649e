#pragma once

#include <span>

#include "collectives/collective.h"
#include "collectives/nccl/handle.h"
#include "collectives/nccl/staging.h"
#include "runtime/cuda/cuda_device.h"

namespace fsdp {

/// Turns each kind of call into NCCL's, on one stream.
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
  void all_to_all(const Collective& collective);
  void send_receive(const Collective& collective);
  void all_reduce(const Collective& collective);
  void all_reduce_in_order(const Elements& values, Reduction reduction);
  void reduce_scatter(const Collective& collective);
  void reduce_scatter_in_order(const Collective& collective);

  /// As one group, so that no transfer waits for another.
  void exchange(std::span<const Transfer> transfers);
  CudaDevice& device_;
  Stream& stream_;
  NcclHandle& handle_;
  int rank_;
  int size_;
  NcclStaging staging_;
};

}  // namespace fsdp
