#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace fsdp {

/// How an all-gather brings each shard to each host only once. A shard goes straight to the ranks of its own host. On
/// every other, it goes to one rank, which relays it to its neighbours. A sum by hosts takes the same paths in
/// reverse. Ranks are those of the group.
struct Relays {
  /// `hosts` has an id for each rank's host, or is empty if there is only one.
  Relays(std::span<const int64_t> hosts, int rank, int ranks);

  /// A neighbour, or this rank, and the shards from other hosts that it gets.
  struct Carrier {
    int rank;
    std::vector<int> shards;
  };

  /// A rank of another host that carries this rank's shard, and the shard's place among those that it carries.
  struct FarCarrier {
    int rank;
    size_t round;
  };

  std::vector<int> targets;  // The ranks that this rank sends its shard to, itself included.
  std::vector<int> sources;  // The ranks that send their shards straight to this rank.
  std::vector<Carrier> carriers;
  std::vector<FarCarrier> far_carriers;
  size_t rounds = 0;           // The most shards that a carrier relays.
  bool saves_traffic = false;  // There are several hosts, and some host has several ranks.
};

}  // namespace fsdp
