#include "collectives/host/relays.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

namespace fsdp {
namespace {

TEST(HostRelays, BringEachShardToEachOtherHostOnceAndToEveryRank) {
  std::mt19937 generator(1);
  for (int trial = 0; trial < 200; ++trial) {
    const auto ranks = static_cast<int>(1 + generator() % 12);
    std::vector<int64_t> hosts(ranks);
    std::ranges::generate(hosts, [&] { return generator() % (1 + trial % 5); });
    std::vector<Relays> all;
    all.reserve(ranks);
    for (int rank = 0; rank < ranks; ++rank) all.emplace_back(hosts, rank, ranks);

    for (int rank = 0; rank < ranks; ++rank) {
      std::vector<int> arrived;
      for (const Relays::Carrier& carrier : all[rank].carriers) {
        arrived.push_back(carrier.rank);
        arrived.insert(arrived.end(), carrier.shards.begin(), carrier.shards.end());
        if (carrier.rank != rank) {
          EXPECT_LE(carrier.shards.size(), all[rank].rounds);
        }
        for (const int shard : carrier.shards) EXPECT_EQ(std::ranges::count(all[carrier.rank].sources, shard), 1);
      }
      EXPECT_EQ(all[rank].far_carriers.size() + all[rank].carriers.size(), all[rank].targets.size());
      for (const auto& [carrier, round] : all[rank].far_carriers) {
        EXPECT_EQ(std::ranges::find(all[carrier].carriers, carrier, &Relays::Carrier::rank)->shards.at(round), rank);
      }
      for (int peer = 0; peer < ranks; ++peer) {
        EXPECT_EQ(std::ranges::count(arrived, peer), 1);
        EXPECT_EQ(std::ranges::count(all[rank].targets, peer), std::ranges::count(all[peer].sources, rank));
        if (hosts[peer] == hosts[rank]) continue;
        EXPECT_EQ(std::ranges::count_if(all[rank].targets, [&](int target) { return hosts[target] == hosts[peer]; }),
                  1);
      }
    }
  }
}

}  // namespace
}  // namespace fsdp
