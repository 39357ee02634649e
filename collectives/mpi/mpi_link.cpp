#include "collectives/mpi/mpi_link.h"

#include <algorithm>

namespace fsdp::mpi {
namespace {

constexpr int64_t kBudgetBytes = 8 << 20;  // Each direction has this budget.
/// Chunks stay below the size from which MPI over TCP asks before it sends. The answer would queue behind the data that
/// is coming the other way, and leave a busy link idle for half of the time.
constexpr int64_t kMostChunkBytes = 32 << 10;
constexpr int kMostSlots = 64;

/// Every free incoming slot has a receive posted. MPI matches them in that order, so they fill like a ring. Messages
/// use only the slots, never the caller's tensors, so a call can be given up at any moment.
class MpiLink final : public Link {
 public:
  MpiLink(World& world, Address own, Address peer, int64_t chunk_bytes, int slots)
      : slots_(slots),
        own_(own),
        peer_(peer),
        slot_bytes_(slot_bytes(chunk_bytes)),
        sends_(world, slots_, slots_ * slot_bytes_),
        receives_(world, slots_, slots_ * slot_bytes_) {
    for (int index = 0; index < slots_; ++index) post_next_receive();
  }

  bool try_send(const Signature& signature, std::span<const std::byte> payload) override {
    if (!sends_.done(next_send_)) return false;
    const std::span message = slot(sends_, next_send_).first(sizeof(Header) + payload.size());
    fill_slot(message.data(), signature, payload);
    // Two sends in each lap of the ring are confirmed, so MPI buffers at most a lap for a peer that is behind.
    const bool confirm = std::ssize(message) == slot_bytes_ && next_send_ % (slots_ / 2) == 0;
    sends_.send(next_send_, message, peer_.rank, peer_.tag, confirm ? Delivery::kConfirmed : Delivery::kAssumed);
    next_send_ = (next_send_ + 1) % slots_;
    return true;
  }

  const Header* try_receive() override {
    if (!receives_.done(next_receive_)) return nullptr;
    return reinterpret_cast<const Header*>(slot(receives_, next_receive_).data());
  }

  void release() override { post_next_receive(); }

  /// MPI moves messages only while it is being called.
  bool try_flush() override { return sends_.all_done(); }

 private:
  std::span<std::byte> slot(const Requests& requests, int index) const {
    return {requests.staging() + index * slot_bytes_, static_cast<size_t>(slot_bytes_)};
  }

  void post_next_receive() {
    receives_.receive(next_receive_, slot(receives_, next_receive_), peer_.rank, own_.tag);
    next_receive_ = (next_receive_ + 1) % slots_;
  }

  int slots_;
  Address own_;
  Address peer_;
  int64_t slot_bytes_;
  Requests sends_;
  Requests receives_;
  int next_send_ = 0;
  int next_receive_ = 0;
};

}  // namespace

int64_t best_chunk_bytes(int ranks) { return chunk_bytes_within(kBudgetBytes, ranks - 1, kMostChunkBytes); }

std::unique_ptr<Link> make_link(World& world, Address own, Address peer, int64_t chunk_bytes, int ranks) {
  const int64_t slots = std::clamp<int64_t>(kBudgetBytes / (ranks - 1) / kMostChunkBytes, Link::kSlots, kMostSlots);
  return std::make_unique<MpiLink>(world, own, peer, chunk_bytes, static_cast<int>(slots));
}

}  // namespace fsdp::mpi
