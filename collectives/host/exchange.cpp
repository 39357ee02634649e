#include "collectives/host/exchange.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "runtime/arithmetic.h"

namespace fsdp {
namespace {

constexpr int kNobody = Communicator::kNobody;
/// Chunks sent ahead of those received: enough to keep a peer busy, and few enough to be in the cache when it comes.
constexpr int64_t kAhead = 2;
constexpr int64_t kEveryChunk = std::numeric_limits<int64_t>::max();

}  // namespace

Exchange::Exchange(Fabric& fabric, Group group, Wiring wiring, Seconds timeout)
    : group_(std::move(group)),
      chunk_bytes_(wiring.chunk_bytes),
      relays_(wiring.hosts, rank(), size()),
      waiter_(fabric, timeout) {
  for (auto& link : wiring.links) lanes_.push_back({.link = std::move(link)});
}

void Exchange::start(const Collective& collective) {
  sent_ = sent_signature(collective);
  expected_ = expected_signature(collective);
  in_place_ = collective.operation == Operation::kAllReduce;
  clear_lanes(collective.operation == Operation::kSendReceive ? 0 : 1);
}

void Exchange::resume() { clear_lanes(0); }

void Exchange::clear_lanes(int64_t headers) {
  cursor_ = 0;
  rounds_ = headers;
  for (Lane& lane : lanes_) {
    lane = {.link = std::move(lane.link), .chunks_to_send = rounds_, .chunks_to_receive = rounds_};
  }
}

void Exchange::send(int peer, const Elements& elements) {
  lanes_[peer].outgoing = elements;
  lanes_[peer].chunks_to_send = count_chunks(elements.bytes());
}

void Exchange::expect(int peer, int64_t bytes) {
  lanes_[peer].incoming_bytes = bytes;
  lanes_[peer].chunks_to_receive = count_chunks(bytes);
  rounds_ = std::max(rounds_, count_chunks(bytes));
}

std::optional<Exchange::Piece> Exchange::next() {
  while (true) {
    if (lent_ != nullptr) std::exchange(lent_, nullptr)->release();
    const int64_t round = cursor_ / size();
    const int peer = static_cast<int>(cursor_ % size());
    if (round == rounds_) break;
    if (peer == 0) start_round(round);
    ++cursor_;

    const Lane& lane = lanes_[peer];
    if (round >= lane.chunks_to_receive) continue;
    const int64_t offset_bytes = round * chunk_bytes_;
    const std::byte* data = lane.link ? receive(peer) : lane.outgoing.data + offset_bytes;
    if (lane.incoming_bytes > 0) return Piece{peer, offset_bytes, {data, bytes_in_chunk(round, lane.incoming_bytes)}};
  }
  finish();
  return std::nullopt;
}

int64_t Exchange::count_chunks(int64_t bytes) const { return std::max<int64_t>(1, ceil_div(bytes, chunk_bytes_)); }

size_t Exchange::bytes_in_chunk(int64_t chunk, int64_t total_bytes) const {
  return std::min(chunk_bytes_, total_bytes - chunk * chunk_bytes_);
}

int Exchange::send_up_to(int64_t end) {
  while (true) {
    // Each peer gets one chunk, starting from the next rank, so that no peer is served last by everyone.
    int behind = kNobody;
    bool moved = false;
    for (int step = 1; step < size(); ++step) {
      const int peer = (rank() + step) % size();
      Lane& lane = lanes_[peer];
      const int64_t chunk = lane.chunks_sent;
      if (chunk >= std::min(end, lane.chunks_to_send)) continue;
      const std::span payload(lane.outgoing.data + chunk * chunk_bytes_, bytes_in_chunk(chunk, lane.outgoing.bytes()));
      if (lane.link->try_send(sent_, payload)) {
        ++lane.chunks_sent;
        moved = true;
      } else if (behind == kNobody) {
        behind = peer;
      }
    }
    if (!moved) return behind;
    waiter_.reset();
  }
}

void Exchange::finish_sending(int64_t end) {
  for (int peer = send_up_to(end); peer != kNobody; peer = send_up_to(end)) waiter_.wait(group_.members[peer], sent_);
}

void Exchange::start_round(int64_t round) {
  send_up_to(round + kAhead);
  if (in_place_) finish_sending(round + 1);
}

const std::byte* Exchange::receive(int peer) {
  Link& link = *lanes_[peer].link;
  const Link::Header* header = link.try_receive();
  for (; header == nullptr; header = link.try_receive()) {
    send_up_to(kEveryChunk);  // The peer may want all of them before it sends any.
    waiter_.wait(group_.members[peer], expected_);
  }
  waiter_.reset();
  waiter_.compare(group_.members[peer], expected_, header->signature);
  lent_ = &link;
  return header->payload();
}

void Exchange::finish() {
  finish_sending(kEveryChunk);
  for (int peer = 0; peer < size(); ++peer) {
    Link* link = lanes_[peer].link.get();
    while (link != nullptr && !link->try_flush()) waiter_.wait(group_.members[peer], sent_);
    waiter_.reset();
  }
}

}  // namespace fsdp
