#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace fsdp {

/// How an all-gather brings each shard to each host only once. A shard goes straight to the ranks of its own host. On
/// every other, it goes to one rank, which relays it to its neighbours. Ranks are those of the group.
struct Relays {
  /// `hosts` has an id for each rank's host, or is empty if there is only one.
  Relays(std::span<const int64_t> hosts, int rank, int ranks);

  /// A neighbour, or this rank, and the shards from other hosts that it gets.
  struct Carrier {
    int rank;
    std::vector<int> shards;
  };

  std::vector<int> targets;  // The ranks that this rank sends its shard to, itself included.
  std::vector<int> sources;  // The ranks that send their shards straight to this rank.
  std::vector<Carrier> carriers;
  size_t rounds = 0;  // The most shards that a carrier relays.
};

}  // namespace fsdp
