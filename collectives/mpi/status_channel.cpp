#include "collectives/mpi/status_channel.h"

#include <array>
#include <cstddef>
#include <new>

namespace fsdp::mpi {
namespace {

/// A status message as it travels. It is small enough for MPI to send at once, without a reply from the receiver.
struct Packet {
  uint64_t sequence_number;
  int32_t sender;
  int32_t awaited;
  StatusMessage::Kind kind;
  Ending ending;
  uint16_t reason_size;
  std::array<char, 2000> reason;
};

}  // namespace

StatusChannel::StatusChannel(World& world) : world_(world), inbox_(world, 1, sizeof(Packet)) { post_receive(); }

void StatusChannel::send_to_all(const StatusMessage& message) {
  const std::scoped_lock lock(mutex_);
  Requests& sends = outbox_.emplace_back(world_, world_.size(), sizeof(Packet));
  auto& packet = *new (sends.staging())
                     Packet{message.sequence_number, world_.rank(), message.awaited, message.kind, message.ending};
  packet.reason_size = static_cast<uint16_t>(message.reason.copy(packet.reason.data(), packet.reason.size()));
  const std::span bytes(sends.staging(), offsetof(Packet, reason) + packet.reason_size);
  for (int rank = 0; rank < world_.size(); ++rank) {
    if (rank != world_.rank()) sends.send(rank, bytes, rank, kTag);
  }
}

void StatusChannel::deliver(JobStatus& status) {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) return;  // The caller will be back, and another thread is probably delivering.
  outbox_.remove_if([](Requests& sends) { return sends.all_done(); });
  while (inbox_.done(0)) {
    const auto& packet = *reinterpret_cast<const Packet*>(inbox_.staging());
    status.apply(packet.sender, {packet.kind,
                                 {packet.reason.data(), packet.reason_size},
                                 packet.awaited,
                                 packet.ending,
                                 packet.sequence_number});
    post_receive();
  }
}

bool StatusChannel::all_sent() {
  const std::scoped_lock lock(mutex_);
  return outbox_.empty();
}

void StatusChannel::post_receive() { inbox_.receive(0, {inbox_.staging(), sizeof(Packet)}, MPI_ANY_SOURCE, kTag); }

}  // namespace fsdp::mpi
