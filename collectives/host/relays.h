#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace fsdp {

/// How an all-gather brings each shard to each node only once. A shard goes straight to the ranks of its own node. On
/// every other, it goes to one rank, which relays it to its neighbours. Ranks are those of the group.
struct Relays {
  /// `nodes` has a name for each rank's node, or is empty if there is only one.
  Relays(std::span<const int64_t> nodes, int rank, int ranks);

  /// A neighbour, or this rank, and the shards from other nodes that it gets.
  struct Carrier {
    int rank;
    std::vector<int> shards;
  };

  std::vector<int> targets;  // Whom this rank sends its shard to, itself included.
  std::vector<int> sources;  // Whose shards it gets straight from them.
  std::vector<Carrier> carriers;
  size_t rounds = 0;  // The most shards that a carrier relays.
};

}  // namespace fsdp
