#include "collectives/host/relays.h"

#include <algorithm>
#include <map>

namespace fsdp {

Relays::Relays(std::span<const int64_t> hosts, int rank, int ranks) {
  const auto host_of = [&](int member) { return hosts.empty() ? 0 : hosts[member]; };
  std::map<int64_t, std::vector<int>> residents;
  for (int member = 0; member < ranks; ++member) residents[host_of(member)].push_back(member);
  const std::vector<int>& neighbours = residents.at(host_of(rank));
  targets = sources = neighbours;
  for (const int neighbour : neighbours) carriers.push_back({neighbour});

  // A host's residents take the shards of all other ranks round-robin.
  for (const auto& [host, members] : residents) {
    const bool here = host == host_of(rank);
    size_t dealt = 0;
    for (int shard = 0; shard < (here ? ranks : rank + 1); ++shard) {
      if (host_of(shard) == host) continue;
      const size_t round = dealt / members.size(), place = dealt++ % members.size();
      if (shard == rank) {
        targets.push_back(members[place]);
        far_carriers.push_back({members[place], round});
      }
      if (!here) continue;
      carriers[place].shards.push_back(shard);
      if (members[place] == rank) sources.push_back(shard);
    }
  }
  if (neighbours.size() > 1) rounds = carriers.front().shards.size();
  saves_traffic = residents.size() > 1 && std::ssize(residents) < ranks;
}

}  // namespace fsdp
