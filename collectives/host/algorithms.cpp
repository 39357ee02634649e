#include "collectives/host/algorithms.h"

#include <algorithm>
#include <cstring>

#include "kernels/cpu/host_math.h"
#include "runtime/arithmetic.h"

namespace fsdp {
namespace {

/// A rank's share of `whole`. Where they cannot be equal, the last shares are short or empty.
Elements share(const Elements& whole, int rank, const Exchange& exchange) {
  const int64_t numel = ceil_div(whole.numel, exchange.size());
  const int64_t first = std::min(rank * numel, whole.numel);
  return {whole.data + first * size_of(whole.dtype), std::min(numel, whole.numel - first), whole.dtype};
}

void copy_piece(const Elements& to, const Exchange::Piece& piece) {
  std::byte* target = to.data + piece.offset_bytes;
  if (target != piece.bytes.data()) std::memcpy(target, piece.bytes.data(), piece.bytes.size());
}

/// Fills each rank's share of `full` with what that rank sends.
void send_to_all(const Elements& elements, Exchange& exchange) {
  for (int peer = 0; peer < exchange.size(); ++peer) exchange.send(peer, elements);
}

void send_shares(const Elements& full, Exchange& exchange) {
  for (int peer = 0; peer < exchange.size(); ++peer) exchange.send(peer, share(full, peer, exchange));
}

void expect_from_all(int64_t bytes, Exchange& exchange) {
  for (int peer = 0; peer < exchange.size(); ++peer) exchange.expect(peer, bytes);
}

/// Fills `to` from one peer, or from nobody.
void collect_from(int peer, const Elements& to, Exchange& exchange) {
  if (peer != Communicator::kNobody) exchange.expect(peer, to.bytes());
  while (const auto piece = exchange.next()) copy_piece(to, *piece);
}

/// Fills each rank's share of `full` with its `own`, so that none crosses to a host twice.
void all_gather(const Elements& full, const Elements& own, Exchange& exchange) {
  const Relays& relays = exchange.relays();
  for (const int peer : relays.targets) exchange.send(peer, own);
  for (const int peer : relays.sources) exchange.expect(peer, share(full, peer, exchange).bytes());
  while (const auto piece = exchange.next()) copy_piece(share(full, piece->peer, exchange), *piece);

  for (size_t round = 0; round < relays.rounds; ++round) {
    const auto relayed_by = [&](int rank) {
      const std::vector<int>& shards = std::ranges::find(relays.carriers, rank, &Relays::Carrier::rank)->shards;
      return round < shards.size() ? share(full, shards[round], exchange) : Elements();
    };
    exchange.resume();
    for (const Relays::Carrier& neighbour : relays.carriers) {
      if (neighbour.rank == exchange.rank()) continue;
      exchange.send(neighbour.rank, relayed_by(exchange.rank()));
      exchange.expect(neighbour.rank, relayed_by(neighbour.rank).bytes());
    }
    while (const auto piece = exchange.next()) copy_piece(relayed_by(piece->peer), *piece);
  }
}

void reduce_scatter(const Collective& collective, Exchange& exchange) {
  const DType dtype = collective.input.dtype;
  send_shares(collective.input, exchange);
  expect_from_all(collective.output.numel * size_of(dtype), exchange);
  while (const auto piece = exchange.next()) {
    float* sum = reinterpret_cast<float*>(collective.output.data) + piece->offset_bytes / size_of(dtype);
    const int64_t numel = std::ssize(piece->bytes) / size_of(dtype);
    if (piece->peer == 0 && !collective.scatter.add) std::fill_n(sum, numel, 0.0F);
    kernels::cpu::scale_now({.data = sum, .add = true}, {piece->bytes.data(), dtype}, numel, collective.scatter.factor);
  }
}

/// Combines what every rank sends into `result`.
void reduce_into(const Elements& result, Reduction reduction, Exchange& exchange, Reducer& reducer) {
  expect_from_all(result.bytes(), exchange);
  while (const auto piece = exchange.next()) {
    if (piece->peer == 0) reducer.start(reduction, result.dtype, std::ssize(piece->bytes) / size_of(result.dtype));
    reducer.add(piece->bytes.data());
    if (piece->peer == exchange.size() - 1) reducer.store(result.data + piece->offset_bytes);
  }
}

/// A small tensor is reduced by every rank, in one trip. Of a large one each rank reduces a share, and hands it round.
void all_reduce(const Collective& collective, Exchange& exchange, Reducer& reducer) {
  const Elements& values = collective.output;
  if (values.bytes() <= exchange.chunk_bytes()) {
    send_to_all(values, exchange);
    return reduce_into(values, collective.reduction, exchange, reducer);
  }
  const Elements own = share(values, exchange.rank(), exchange);
  send_shares(values, exchange);
  reduce_into(own, collective.reduction, exchange, reducer);
  exchange.start(collective);
  all_gather(values, own, exchange);
}

}  // namespace

void run_collective(const Collective& collective, Exchange& exchange, Reducer& reducer) {
  exchange.start(collective);
  switch (collective.operation) {
    case Operation::kReduceScatter: return reduce_scatter(collective, exchange);
    case Operation::kAllReduce: return all_reduce(collective, exchange, reducer);
    case Operation::kAllGather: return all_gather(collective.output, collective.input, exchange);
    case Operation::kBroadcast:
      if (exchange.rank() == collective.root) send_to_all(collective.input, exchange);
      return collect_from(collective.root, collective.output, exchange);
    case Operation::kSendReceive:
      if (collective.to != Communicator::kNobody) exchange.send(collective.to, collective.input);
      return collect_from(collective.from, collective.output, exchange);
    case Operation::kBarrier: return collect_from(Communicator::kNobody, {}, exchange);
  }
}

}  // namespace fsdp
