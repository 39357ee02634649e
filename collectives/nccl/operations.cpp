#include "collectives/nccl/operations.h"

#include <algorithm>
#include <array>

#include "collectives/nccl/fold.h"
#include "runtime/arithmetic.h"
#include "runtime/dtype_cases.h"

namespace fsdp {
namespace {

/// Maps the dtypes that NCCL may reduce itself. The half types are always folded instead.
ncclDataType_t to_nccl(DType dtype) {
  switch (dtype) {
    case DType::kFloat32: return ncclFloat32;
    case DType::kFloat64: return ncclFloat64;
    case DType::kInt64: return ncclInt64;
    case DType::kInt32: return ncclInt32;
    case DType::kUInt8: return ncclUint8;
    case DType::kBFloat16:
    case DType::kFloat16:
    case DType::kInt16:
    case DType::kInt8:
    case DType::kBool: break;
  }
  refuse_dtype("a reduction by NCCL", dtype);
}

Elements chunk_of(const Elements& whole, int64_t first, int64_t most) {
  return {whole.data + first * size_of(whole.dtype), std::min(most, whole.numel - first), whole.dtype};
}

}  // namespace

void NcclOperations::enqueue(const Collective& collective) {
  // Sizes are the same on all ranks, so all skip alike.
  if (collective.input.numel == 0 && collective.output.numel == 0) return;
  device_.activate();
  staging_.prepare(collective);
  switch (collective.operation) {
    case Operation::kAllGather: return all_gather(collective.output, collective.input);
    case Operation::kReduceScatter: return reduce_scatter(collective);
    case Operation::kAllReduce: return all_reduce(collective);
    case Operation::kBroadcast: return broadcast(collective.output, collective.root);
    case Operation::kSendReceive: return send_receive(collective);
    case Operation::kBarrier: return;
  }
}

void NcclOperations::all_gather(const Elements& full, const Elements& shard) {
  handle_.issue("ncclAllGather", [&](ncclComm_t comm) {
    return ncclAllGather(shard.data, full.data, shard.bytes(), ncclUint8, comm, native(stream_));
  });
}

void NcclOperations::broadcast(const Elements& values, int root) {
  handle_.issue("ncclBroadcast", [&](ncclComm_t comm) {
    return ncclBroadcast(values.data, values.data, values.bytes(), ncclUint8, root, comm, native(stream_));
  });
}

void NcclOperations::send_receive(const Collective& collective) {
  exchange(std::array{Transfer{Transfer::Direction::kSend, collective.input, collective.to},
                      Transfer{Transfer::Direction::kReceive, collective.output, collective.from}});
}

void NcclOperations::all_reduce(const Collective& collective) {
  const Elements& values = collective.output;
  const Reduction reduction = collective.reduction;
  if (staging_.folds(collective)) return all_reduce_in_order(collective);
  handle_.issue("ncclAllReduce", [&](ncclComm_t comm) {
    return ncclAllReduce(values.data, values.data, values.numel, to_nccl(values.dtype),
                         reduction == Reduction::kSum ? ncclSum : ncclMax, comm, native(stream_));
  });
}

void NcclOperations::all_reduce_in_order(const Collective& collective) {
  fold_in_chunks(collective, collective.input, [&](const Elements& all, int64_t first) {
    all_gather(all, chunk_of(collective.input, first, all.numel / size_));
  });
}

void NcclOperations::reduce_scatter(const Collective& collective) {
  if (staging_.folds(collective)) return reduce_scatter_in_order(collective);
  const Elements& shard = collective.output;
  const ReduceScatterOptions& options = collective.scatter;
  const Elements sum = options.add ? staging_.elements(shard.numel, shard.dtype) : shard;
  handle_.issue("ncclReduceScatter", [&](ncclComm_t comm) {
    return ncclReduceScatter(collective.input.data, sum.data, sum.numel, ncclFloat32, ncclSum, comm, native(stream_));
  });
  if (options.add || options.factor != 1) {
    fold(device_, stream_, shard, RankParts::single(sum), Reduction::kSum, options);
  }
}

void NcclOperations::reduce_scatter_in_order(const Collective& collective) {
  fold_in_chunks(collective, collective.input.part(rank_, size_), [&](const Elements& all, int64_t first) {
    std::vector<Transfer> transfers;
    for (int peer = 0; peer < size_; ++peer) {
      if (peer == rank_) continue;
      const Elements sent = chunk_of(collective.input.part(peer, size_), first, all.numel / size_);
      transfers.push_back({Transfer::Direction::kSend, sent, peer});
      transfers.push_back({Transfer::Direction::kReceive, all.part(peer, size_), peer});
    }
    exchange(transfers);
  });
}

void NcclOperations::fold_in_chunks(const Collective& collective, const Elements& own_part,
                                    const ChunkTransfer& transfer) {
  const int64_t most = staging_.chunk_numel(own_part.dtype);
  const int64_t chunks = ceil_div(own_part.numel, most);
  if (chunks > 1 && !fold_stream_) {
    fold_stream_ = std::make_unique<CudaStream>(device_.context(), CudaStream::Priority::kHigh);
  }
  const auto own_chunk = [&](int64_t chunk) { return chunk_of(own_part, chunk * most, most); };
  const auto buffer = [&](int64_t chunk) {
    return staging_.chunk_buffer(chunk, own_chunk(chunk).numel, own_part.dtype);
  };
  const auto transfer_chunk = [&](int64_t chunk, Stream& /*stream*/) { transfer(buffer(chunk), chunk * most); };
  const auto fold_chunk = [&](int64_t chunk, Stream& stream) {
    const Elements own = own_chunk(chunk);
    fold(device_, stream, chunk_of(collective.output, chunk * most, most),
         {buffer(chunk).data, own.bytes(), own.dtype, size_, rank_, own.data}, collective.reduction,
         collective.scatter);
  };
  pipeline_chunks(chunks, stream_, fold_stream_.get(), transfer_chunk, fold_chunk);
}

void NcclOperations::exchange(std::span<const Transfer> transfers) {
  cudaStream_t stream = native(stream_);
  handle_.issue("a group of ncclSend and ncclRecv", [&](ncclComm_t comm) {
    ncclResult_t result = ncclGroupStart();
    if (result != ncclSuccess) return result;
    for (const auto& [direction, elements, peer] : transfers) {
      if (elements.numel == 0 || (result != ncclSuccess && result != ncclInProgress)) continue;
      result = direction == Transfer::Direction::kSend
                   ? ncclSend(elements.data, elements.bytes(), ncclUint8, peer, comm, stream)
                   : ncclRecv(elements.data, elements.bytes(), ncclUint8, peer, comm, stream);
    }
    // The group ends even after a failure, or this thread's later calls would join it.
    const ncclResult_t end = ncclGroupEnd();
    return result == ncclSuccess || result == ncclInProgress ? end : result;
  });
}

}  // namespace fsdp
