// The calls of NCCL that the project makes, in non-blocking mode. Each is still in progress when it returns, so a
// caller that does not poll before its next step gets a wrong order. A call whose peer has gone never ends.
#include <nccl.h>

#include <cstdlib>
#include <utility>

#include "tests/emulator/machine.h"
#include "tests/emulator/nccl_call.h"

using namespace fsdp::emulator;
using Kind = NcclCall::Header::Kind;

namespace {

/// What a communicator shares with its work on the GPU, which may outlive an abort.
struct Endpoint {
  Endpoint(const ncclUniqueId& id, int rank, int size, uint64_t gpu) : network(id, rank, size, gpu) {}

  Network network;
  std::atomic<bool> aborted = false;
  std::atomic<ncclResult_t> error = ncclSuccess;
};

}  // namespace

struct ncclComm {
  int ordinal;
  std::shared_ptr<Endpoint> endpoint;
  std::function<bool()> in_progress;  // Returns true once what the last call began is complete.
  Marker last_end;
  bool finalized = false;
  std::atomic<bool> occupied = false;
};

namespace {

class Inside {
 public:
  explicit Inside(ncclComm_t comm) : comm_(comm) {
    expect(!comm->occupied.exchange(true), "two threads are inside one NCCL communicator");
  }
  ~Inside() { comm_->occupied = false; }

 private:
  ncclComm_t comm_;
};

/// The calls since ncclGroupStart.
struct Group {
  bool open = false;
  ncclComm_t comm = nullptr;
  cudaStream_t stream = nullptr;
  std::shared_ptr<NcclCall> call;
};

Group& group() {
  thread_local Group state;
  return state;
}

void expect_idle(ncclComm_t comm) {
  expect(!comm->in_progress, "NCCL was called while the communicator's last call was still in progress");
  expect(!comm->finalized, "a finalized NCCL communicator was used");
}

bool orders_launches() {
  const char* setting = std::getenv("NCCL_LAUNCH_ORDER_IMPLICIT");
  return setting != nullptr && std::string_view(setting) == "1";
}

bool attempt(NcclCall& call, Endpoint& endpoint) {
  if (endpoint.aborted) return true;
  const Links links = current_gpu().links;
  if (links == Links::kBroken) endpoint.error = ncclRemoteError;
  if (links != Links::kWorking || endpoint.error != ncclSuccess) return false;
  const NcclCall::Progress progress = call.advance(endpoint.network);
  if (progress == NcclCall::Progress::kMismatch) endpoint.error = ncclInvalidUsage;
  return progress == NcclCall::Progress::kDone;
}

void put_on_stream(ncclComm_t comm, cudaStream_t stream, const std::shared_ptr<NcclCall>& call) {
  const int callers_gpu = std::exchange(this_thread().ordinal, comm->ordinal);
  Gpu& device = current_gpu();
  Scheduler& scheduler = device.scheduler;
  const auto queue = queue_of(stream);

  scheduler.push_wait(queue, comm->last_end);  // One communicator runs one call at a time, whatever the streams.
  if (orders_launches()) scheduler.push_wait(queue, device.last_nccl_start);
  const auto finished = std::make_shared<bool>(false);
  enqueue(stream, [call, endpoint = comm->endpoint, earlier = std::exchange(device.last_nccl_finished, finished)] {
    expect(!earlier || *earlier || orders_launches(),
           "a call of NCCL started before an earlier one on another communicator had ended, which can deadlock");
    if (!endpoint->aborted) call->start();
  });
  device.last_nccl_start = scheduler.mark(queue);
  enqueue_until(stream, [call, endpoint = comm->endpoint, finished] { return *finished = attempt(*call, *endpoint); });
  comm->last_end = scheduler.mark(queue);
  this_thread().ordinal = callers_gpu;
}

/// Adds messages to the open group, or makes a group of them.
template <class Describe>
ncclResult_t submit(ncclComm_t comm, cudaStream_t stream, const Describe& describe) {
  const bool alone = !group().open;
  if (alone) ncclGroupStart();
  {
    const Inside inside(comm);
    expect_idle(comm);
    expect(&current_gpu() == &gpu(comm->ordinal), "NCCL was called while its GPU was not current");
    expect(group().comm == nullptr || (group().comm == comm && group().stream == stream),
           "a group over several communicators or streams is not emulated");
    group().comm = comm;
    group().stream = stream;
    describe(*group().call, comm->endpoint->network.rank(), comm->endpoint->network.size());
  }
  return alone ? ncclGroupEnd() : ncclSuccess;
}

template <class Describe>
ncclResult_t submit_collective(ncclComm_t comm, cudaStream_t stream, const Describe& describe) {
  expect(!group().open, "a collective inside a group is not emulated");
  return submit(comm, stream, describe);
}

std::span<std::byte> buffer(const void* data, size_t count, ncclDataType_t type) {
  const size_t bytes = count * size_of(type);
  expect(reinterpret_cast<uintptr_t>(data) % size_of(type) == 0, "NCCL was given a misaligned buffer");
  return {static_cast<std::byte*>(reach_bytes(data, static_cast<int64_t>(bytes), "a buffer of NCCL's")), bytes};
}

std::span<std::byte> part(std::span<std::byte> whole, int index, int parts) {
  return whole.subspan(whole.size() / parts * index, whole.size() / parts);
}

void expect_in_place_or_apart(std::span<std::byte> small, std::span<std::byte> large, int rank, int parts) {
  const bool apart = small.data() + small.size() <= large.data() || large.data() + large.size() <= small.data();
  expect(apart || small.data() == part(large, rank, parts).data(),
         "NCCL's buffers overlap, but not as it defines for a call in place");
}

NcclCall::Header header(Kind kind, size_t count, ncclDataType_t type, int detail = 0) {
  return {kind, type, static_cast<int64_t>(count), detail};
}

void expect_rank(int rank, int size) { expect(rank >= 0 && rank < size, "NCCL was given a rank outside the group"); }

}  // namespace

void fsdp::emulator::set_links(int ordinal, Links links) { gpu(ordinal).links = links; }

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclRemoteError ? "a link is broken" : "invalid usage: ranks differ in a call, or share a GPU";
}

const char* ncclGetLastError(ncclComm_t /*comm*/) { return "This NCCL is emulated"; }

// The life of a communicator.

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = Network::new_id();
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank, ncclConfig_t* config) {
  const ncclConfig_t fresh = NCCL_CONFIG_INITIALIZER;
  expect(config != nullptr && config->magic == fresh.magic, "a configuration must start as NCCL_CONFIG_INITIALIZER");
  expect(config->blocking == 0, "a blocking communicator cannot be aborted safely");
  expect_rank(rank, size);
  const char* host = std::getenv("NCCL_HOSTID");
  const uint64_t place = std::hash<std::string_view>()(host != nullptr ? host : "") + current_gpu().bus;
  const auto endpoint = std::make_shared<Endpoint>(id, rank, size, place);
  ++current_gpu().live_handles;
  ++current_gpu().communicators;
  *comm = new ncclComm{current_gpu().ordinal, endpoint, [endpoint] {
                         if (!endpoint->network.all_reached(Network::Stage::kJoined)) return false;
                         if (!endpoint->network.gpus_are_distinct()) endpoint->error = ncclInvalidUsage;
                         return true;
                       }};
  return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  const Inside inside(comm);
  if (comm->in_progress && comm->in_progress()) comm->in_progress = nullptr;
  *state = comm->in_progress ? ncclInProgress : comm->endpoint->error.load();
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  const Inside inside(comm);
  expect_idle(comm);
  comm->finalized = true;
  comm->in_progress = [comm] {
    if (!gpu(comm->ordinal).scheduler.query(comm->last_end)) return false;
    comm->endpoint->network.enter(Network::Stage::kFinalized);
    return comm->endpoint->network.all_reached(Network::Stage::kFinalized);
  };
  return ncclInProgress;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  expect(comm->finalized && !comm->in_progress, "an NCCL communicator was destroyed before it was finalized");
  return ncclCommAbort(comm);
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  expect(!comm->occupied.exchange(true), "an NCCL communicator was aborted with another thread inside it");
  comm->endpoint->aborted = true;
  gpu(comm->ordinal).scheduler.wait(comm->last_end);  // Its memory is freed only once its kernels have left.
  --gpu(comm->ordinal).live_handles;
  delete comm;
  return ncclSuccess;
}

// Communication.

ncclResult_t ncclGroupStart() {
  expect(!group().open, "nested groups are not emulated");
  group() = {.open = true, .call = std::make_shared<NcclCall>()};
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  const Group ended = std::exchange(group(), {});
  expect(ended.open, "ncclGroupEnd was called outside a group");
  if (ended.comm == nullptr) return ncclSuccess;
  ended.comm->in_progress = [ended, polls = 0]() mutable {
    if (++polls == 2) put_on_stream(ended.comm, ended.stream, ended.call);
    return polls == 2;
  };
  return ncclInProgress;
}

ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return submit(comm, stream, [&](NcclCall& call, int /*rank*/, int size) {
    expect_rank(peer, size);
    call.send(peer, header(Kind::kPointToPoint, count, type), buffer(from, count, type));
  });
}

ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
  return submit(comm, stream, [&](NcclCall& call, int /*rank*/, int size) {
    expect_rank(peer, size);
    call.receive(peer, header(Kind::kPointToPoint, count, type), buffer(to, count, type));
  });
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  return submit_collective(comm, stream, [&](NcclCall& call, int rank, int size) {
    const auto shard = buffer(from, count, type), full = buffer(to, count * size, type);
    expect_in_place_or_apart(shard, full, rank, size);
    for (int peer = 0; peer < size; ++peer) {
      call.send(peer, header(Kind::kAllGather, count, type), shard);
      call.receive(peer, header(Kind::kAllGather, count, type), part(full, peer, size));
    }
  });
}

ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t operation,
                               ncclComm_t comm, cudaStream_t stream) {
  return submit_collective(comm, stream, [&](NcclCall& call, int rank, int size) {
    const auto full = buffer(from, count * size, type), shard = buffer(to, count, type);
    expect_in_place_or_apart(shard, full, rank, size);
    const NcclCall::Header same = header(Kind::kReduceScatter, count, type, operation);
    for (int peer = 0; peer < size; ++peer) call.send(peer, same, part(full, peer, size));
    call.reduce(size, same, shard);
  });
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t operation,
                           ncclComm_t comm, cudaStream_t stream) {
  return submit_collective(comm, stream, [&](NcclCall& call, int /*rank*/, int size) {
    const auto input = buffer(from, count, type), output = buffer(to, count, type);
    expect_in_place_or_apart(input, output, 0, 1);
    const NcclCall::Header same = header(Kind::kAllReduce, count, type, operation);
    for (int peer = 0; peer < size; ++peer) call.send(peer, same, input);
    call.reduce(size, same, output);
  });
}

ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                           cudaStream_t stream) {
  return submit_collective(comm, stream, [&](NcclCall& call, int rank, int size) {
    expect_rank(root, size);
    const NcclCall::Header same = header(Kind::kBroadcast, count, type, root);
    call.receive(root, same, buffer(to, count, type));
    if (rank != root) return;
    expect_in_place_or_apart(buffer(from, count, type), buffer(to, count, type), 0, 1);
    for (int peer = 0; peer < size; ++peer) call.send(peer, same, buffer(from, count, type));
  });
}
