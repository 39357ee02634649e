#include "collectives/host/relays.h"

#include <algorithm>
#include <map>

namespace fsdp {

Relays::Relays(std::span<const int64_t> nodes, int rank, int ranks) {
  const auto node_of = [&](int member) { return nodes.empty() ? 0 : nodes[member]; };
  std::map<int64_t, std::vector<int>> residents;
  for (int member = 0; member < ranks; ++member) residents[node_of(member)].push_back(member);
  const std::vector<int>& neighbours = residents.at(node_of(rank));
  targets = sources = neighbours;
  for (const int neighbour : neighbours) carriers.push_back({neighbour});

  // A node's residents take the shards of all other ranks in turn.
  for (const auto& [node, members] : residents) {
    const bool here = node == node_of(rank);
    size_t turn = 0;
    for (int shard = 0; shard < (here ? ranks : rank + 1); ++shard) {
      if (node_of(shard) == node) continue;
      const size_t place = turn++ % members.size();
      if (shard == rank) targets.push_back(members[place]);
      if (!here) continue;
      carriers[place].shards.push_back(shard);
      if (members[place] == rank) sources.push_back(shard);
    }
  }
  if (neighbours.size() > 1) rounds = carriers.front().shards.size();
}

}  // namespace fsdp
