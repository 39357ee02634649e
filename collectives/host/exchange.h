#pragma once

#include <optional>

#include "collectives/host/fabric.h"
#include "collectives/host/relays.h"
#include "collectives/host/waiter.h"

namespace fsdp {

/// Moves one call's bytes between a rank and the members of its group, itself included. The caller says what goes to
/// each peer and how much comes from it, and then takes what arrives piece by piece: the first chunk of every peer in
/// rank order, then the second of every peer, and so on. So a sum needs no more memory than a chunk.
///
/// Except in send_receive, every peer gets at least a header, so that signatures are always compared.
class Exchange {
 public:
  struct Piece {
    int peer;
    int64_t offset_bytes;  // The piece's offset in all that this peer sends.
    std::span<const std::byte> bytes;
  };

  Exchange(Fabric& fabric, Group group, Wiring wiring, Seconds timeout);

  const Group& group() const { return group_; }
  int rank() const { return group_.rank; }
  int size() const { return group_.size(); }
  int64_t chunk_bytes() const { return chunk_bytes_; }

  const Relays& relays() const { return relays_; }
  bool within_one_host() const { return std::ssize(relays_.carriers) == size(); }

  void start(const Collective& collective);
  /// Starts a further part of that call, which involves only the peers that send() and expect() name.
  void resume();
  void send(int peer, const Elements& elements);
  void expect(int peer, int64_t bytes);

  /// Waits for the next piece, which is valid until the next call. Returns nothing once all has come and gone. In an
  /// all_reduce, a piece comes only when the bytes at its offset have left, so it may overwrite them.
  std::optional<Piece> next();

 private:
  /// The traffic with one peer.
  struct Lane {
    std::unique_ptr<Link> link;  // The link is null for this rank, which reads its own bytes where they are.
    Elements outgoing;
    int64_t incoming_bytes = 0;
    int64_t chunks_to_send = 0;
    int64_t chunks_sent = 0;
    int64_t chunks_to_receive = 0;
  };

  void clear_lanes(int64_t headers);
  int64_t count_chunks(int64_t bytes) const;
  size_t bytes_in_chunk(int64_t chunk, int64_t total_bytes) const;
  /// Sends what the links will take of the chunks before `end`. Returns the first peer left short, or kNobody.
  int send_up_to(int64_t end);
  void finish_sending(int64_t end);
  void start_round(int64_t round);
  const std::byte* receive(int peer);
  void finish();

  Group group_;
  int64_t chunk_bytes_;
  Relays relays_;
  std::vector<Lane> lanes_;
  Waiter waiter_;

  Signature sent_;
  Signature expected_;
  bool in_place_ = false;
  int64_t rounds_ = 0;
  int64_t cursor_ = 0;    // Counts through the peers, round after round.
  Link* lent_ = nullptr;  // This link holds the piece that the caller has.
};

}  // namespace fsdp
