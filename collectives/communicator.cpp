#include "collectives/communicator.h"

#include <functional>

#include "collectives/collective.h"
#include "runtime/check.h"

namespace fsdp {
namespace {

Elements resolve(const Tensor& tensor, Space space) {
  require(tensor.space() == space, "{}",
          space == Space::kHost ? "this communicator moves host memory, but was given a tensor on the device"
                                : "this communicator moves device memory. Give tensors on the host to its host()");
  return {tensor.data(), tensor.numel(), tensor.dtype()};
}

bool overlap(const Elements& a, const Elements& b) {
  constexpr std::less<> kBefore;
  return a.numel > 0 && b.numel > 0 && kBefore(a.data, b.data + b.bytes()) && kBefore(b.data, a.data + a.bytes());
}

void require_disjoint(const Collective& collective) {
  require(!overlap(collective.input, collective.output), "{} cannot work in place: give it separate tensors",
          to_string(collective.operation));
}

bool is_reducible(DType dtype) { return dtype != DType::kInt16 && dtype != DType::kInt8 && dtype != DType::kBool; }

/// Returns how many bytes this rank sends to others, under the usual algorithms.
int64_t sent_bytes(const Collective& collective, int rank, int ranks) {
  const int64_t bytes = collective.input.bytes();
  switch (collective.operation) {
    case Operation::kAllGather: return bytes * (ranks - 1);
    case Operation::kReduceScatter: return bytes / ranks * (ranks - 1);
    case Operation::kAllReduce: return 2 * (bytes - bytes / ranks);
    case Operation::kBroadcast: return rank == collective.root ? bytes * (ranks - 1) : 0;
    case Operation::kSendReceive: return collective.to == rank ? 0 : bytes;
    case Operation::kBarrier: break;
  }
  return 0;
}

}  // namespace

Event Communicator::all_gather(const Tensor& full, const Tensor& shard, std::string_view label) {
  const Elements input = resolve(shard, space_);
  const Elements output = resolve(full, space_);
  require(output.dtype == input.dtype && output.numel == input.numel * size_,
          "all_gather of {} x {} from each of {} ranks cannot fill {} x {}", input.numel, input.dtype, size_,
          output.numel, output.dtype);
  require(!overlap(input, output) || input.data == output.part(rank_, size_).data,
          "all_gather in place needs the shard to be part {} of the full tensor", rank_);
  return submit({.operation = Operation::kAllGather, .input = input, .output = output}, label);
}

Event Communicator::reduce_scatter(const Tensor& shard, const Tensor& full, const ReduceScatterOptions& options,
                                   std::string_view label) {
  const Collective collective{.operation = Operation::kReduceScatter,
                              .input = resolve(full, space_),
                              .output = resolve(shard, space_),
                              .scatter = options,
                              .by_hosts = by_hosts_};
  require(shard.dtype() == DType::kFloat32 && is_compute_type(full.dtype()),
          "reduce_scatter sums fp32, bf16 or fp16 into fp32, not {} into {}", full.dtype(), shard.dtype());
  require(full.numel() == shard.numel() * size_, "reduce_scatter cannot cut {} elements into {} shards of {}",
          full.numel(), size_, shard.numel());
  require_disjoint(collective);
  return submit(collective, label);
}

Event Communicator::all_reduce(const Tensor& values, Reduction reduction, std::string_view label) {
  const Elements elements = resolve(values, space_);
  require(is_reducible(elements.dtype), "all_reduce does not take {}. Use int32 or uint8", elements.dtype);
  const bool by_hosts = by_hosts_ && reduction == Reduction::kSum && is_compute_type(elements.dtype);
  return submit({.operation = Operation::kAllReduce,
                 .input = elements,
                 .output = elements,
                 .reduction = reduction,
                 .by_hosts = by_hosts},
                label);
}

Event Communicator::broadcast(const Tensor& values, int root, std::string_view label) {
  const Elements elements = resolve(values, space_);
  require(root >= 0 && root < size_, "cannot broadcast from rank {} in a group of {}", root, size_);
  return submit({.operation = Operation::kBroadcast, .input = elements, .output = elements, .root = root}, label);
}

Event Communicator::send_receive(const Tensor& sent, int to, const Tensor& received, int from, std::string_view label) {
  for (const int peer : {to, from}) {
    require(peer >= kNobody && peer < size_, "send_receive cannot reach rank {} in a group of {}", peer, size_);
  }
  const Collective collective{.operation = Operation::kSendReceive,
                              .input = to == kNobody ? Elements() : resolve(sent, space_),
                              .output = from == kNobody ? Elements() : resolve(received, space_),
                              .to = to,
                              .from = from};
  if (to == rank_ || from == rank_) {
    require(to == from && sent.dtype() == received.dtype() && sent.numel() == received.numel(),
            "what a rank sends to itself, it must receive in the same send_receive");
  }
  require_disjoint(collective);
  return submit(collective, label);
}

void Communicator::barrier(std::string_view label) { submit({.operation = Operation::kBarrier}, label).wait(); }

Event Communicator::submit(Collective collective, std::string_view label) {
  collective.label = Label(label);
  if (sequence_ && collective.operation != Operation::kSendReceive) collective.sequence_number = ++*sequence_;
  if (timeline_ == nullptr) return relay(*this, collective);
  const int64_t sent = sent_bytes(collective, rank_, size_);
  timeline_->sent_bytes += sent;
  if (!timeline_->recording()) return relay(*this, collective);
  // On one rank, a collective is a copy like any kernel's.
  const Work work = size_ > 1 ? Work{Activity::kCommunication, sent}
                              : Work{Activity::kKernels, collective.input.bytes() + collective.output.bytes()};
  {
    const Span span(*timeline_, stream(), fmt::format("{} {}", to_string(collective.operation), label), work);
    relay(*this, collective);
  }
  return stream().record();  // The event must follow the span, by which a dry stream keeps time.
}

void Communicator::report_to(Timeline& timeline, const char* name) {
  timeline_ = &timeline;
  stream().set_name(name);
}

Event Communicator::relay(Communicator& to, Collective collective) {
  if (collective.operation != Operation::kSendReceive) ++to.calls_;
  collective.call_number = to.calls_;
  to.enqueue(collective);
  return to.stream().record();
}

}  // namespace fsdp
