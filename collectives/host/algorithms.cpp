#include "collectives/host/algorithms.h"

#include <algorithm>
#include <cstring>

#include "kernels/cpu/host_math.h"
#include "runtime/arithmetic.h"

namespace fsdp {
namespace {

/// Returns as many of those elements as `whole` has.
Elements slice(const Elements& whole, int64_t first, int64_t numel) {
  first = std::min(first, whole.numel);
  return {whole.data + first * size_of(whole.dtype), std::min(numel, whole.numel - first), whole.dtype};
}

/// A rank's share of `whole`. Where they cannot be equal, the last shares are short or empty.
Elements share(const Elements& whole, int rank, const Exchange& exchange) {
  const int64_t numel = ceil_div(whole.numel, exchange.size());
  return slice(whole, rank * numel, numel);
}

void copy_piece(const Elements& to, const Exchange::Piece& piece) {
  std::byte* target = to.data + piece.offset_bytes;
  if (target != piece.bytes.data()) std::memcpy(target, piece.bytes.data(), piece.bytes.size());
}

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

/// Adds all that is expected, which is of `dtype`, to `sums`.
void add_pieces(float* sums, DType dtype, float factor, Exchange& exchange) {
  while (const auto piece = exchange.next()) {
    kernels::cpu::scale_now({.data = sums + piece->offset_bytes / size_of(dtype), .add = true},
                            {piece->bytes.data(), dtype}, std::ssize(piece->bytes) / size_of(dtype), factor);
  }
}

/// Each rank of this host gets the sum, over those ranks, of the elements that `part_for` gives for it.
template <class PartFor>
void sum_within_host(std::vector<float>& sums, const PartFor& part_for, float factor, Exchange& exchange) {
  const std::vector<Relays::Carrier>& neighbours = exchange.relays().carriers;
  const Elements own = part_for(*std::ranges::find(neighbours, exchange.rank(), &Relays::Carrier::rank));
  exchange.resume();
  for (const Relays::Carrier& neighbour : neighbours) {
    exchange.send(neighbour.rank, part_for(neighbour));
    exchange.expect(neighbour.rank, own.bytes());
  }
  sums.assign(own.numel, 0.0F);
  add_pieces(sums.data(), own.dtype, factor, exchange);
}

/// Gives `result` the sum of this rank's share of the input, for which each other host sends one partial sum. The
/// shares are taken a slice at a time, so that those partial sums stay in the cache.
void reduce_scatter_by_hosts(const Collective& collective, const Elements& result, Exchange& exchange) {
  constexpr int64_t kSliceNumel = 1 << 18;
  const Relays& relays = exchange.relays();
  const std::vector<int>& carried = std::ranges::find(relays.carriers, exchange.rank(), &Relays::Carrier::rank)->shards;
  const size_t rounds_here = relays.carriers.front().shards.size();
  const size_t rounds =
      std::max(rounds_here, std::ranges::max(relays.far_carriers, {}, &Relays::FarCarrier::round).round + 1);
  collect_from(Communicator::kNobody, {}, exchange);  // All ranks compare their calls first.

  std::vector<float> total, partial;
  for (int64_t first = 0; first < share(collective.input, 0, exchange).numel; first += kSliceNumel) {
    const auto slice_of = [&](int rank) { return slice(share(collective.input, rank, exchange), first, kSliceNumel); };
    sum_within_host(
        total, [&](const Relays::Carrier& each) { return slice_of(each.rank); }, collective.scatter.factor, exchange);
    for (size_t round = 0; round < rounds; ++round) {
      const auto carried_by = [&](const Relays::Carrier& each) {
        return round < each.shards.size() ? slice_of(each.shards[round]) : Elements();
      };
      if (round < rounds_here) sum_within_host(partial, carried_by, collective.scatter.factor, exchange);
      exchange.resume();
      if (round < carried.size())
        exchange.send(carried[round],
                      {reinterpret_cast<std::byte*>(partial.data()), std::ssize(partial), DType::kFloat32});
      for (const Relays::FarCarrier& carrier : relays.far_carriers) {
        if (carrier.round == round) exchange.expect(carrier.rank, std::ssize(total) * size_of(DType::kFloat32));
      }
      add_pieces(total.data(), DType::kFloat32, 1, exchange);
    }
    const Elements done = slice(result, first, kSliceNumel);
    kernels::cpu::scale_now({done.data, done.dtype, collective.scatter.add}, {total.data()}, done.numel);
  }
}

bool goes_by_hosts(const Collective& collective, const Exchange& exchange) {
  return collective.by_hosts && exchange.relays().saves_traffic;
}

void reduce_scatter(const Collective& collective, Exchange& exchange) {
  if (goes_by_hosts(collective, exchange)) return reduce_scatter_by_hosts(collective, collective.output, exchange);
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
  if (goes_by_hosts(collective, exchange)) {
    reduce_scatter_by_hosts(collective, own, exchange);
  } else {
    send_shares(values, exchange);
    reduce_into(own, collective.reduction, exchange, reducer);
  }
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
