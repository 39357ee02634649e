#include "collectives/mpi/mpi_fabric.h"

#include <algorithm>
#include <utility>

#include "collectives/host/ring_link.h"
#include "collectives/mpi/mpi_link.h"
#include "collectives/mpi/shared_region.h"
#include "runtime/check.h"

namespace fsdp::mpi {
namespace {

/// Open MPI fills its own shared memory as it goes, and dies of a bus error if there is no room.
constexpr int64_t kSpareBytesPerRank = 4 << 20;
constexpr int64_t kBootstrapChunkBytes = 64;

/// The members of a group on each host, by their ranks in the job.
using Hosts = std::map<int64_t, std::vector<int>>;

Hosts sort_into_hosts(const Group& group, const Fabric::Words& host_of) {
  Hosts hosts;
  for (const int member : group.members) hosts[host_of.at(member)].push_back(member);
  return hosts;
}

/// Sums take a chunk from each rank in rank order, so one size must suit every link of the group.
int64_t ring_chunk_bytes(const Group& group, const Hosts& hosts) {
  int64_t bytes = best_chunk_bytes(group.size());
  for (const auto& host : hosts) bytes = std::min(bytes, Rings::best_chunk_bytes(static_cast<int>(host.second.size())));
  return bytes;
}

/// The place of `rank` in `ranks`, or their number if it is not there.
int place_of(int rank, const std::vector<int>& ranks) {
  return static_cast<int>(std::ranges::find(ranks, rank) - ranks.begin());
}

}  // namespace

MpiFabric::MpiFabric(World& world, const Placement& placement)
    : Fabric(world.rank(), std::make_shared<JobStatus>(world.size())),
      world_(world),
      placement_(placement),
      channel_(world) {}

Wiring MpiFabric::bootstrap() {
  const int tag = std::exchange(next_bootstrap_tag_, next_bootstrap_tag_ + 2);
  Wiring wiring{.chunk_bytes = kBootstrapChunkBytes};
  for (int peer = 0; peer < world_.size(); ++peer) {
    wiring.links.push_back(
        peer == rank() ? nullptr : make_link(world_, {rank(), tag}, {peer, tag}, wiring.chunk_bytes, world_.size()));
  }
  return wiring;
}

// Each choice here follows from gathered words alone, so all members make the same one whatever their own options.
Wiring MpiFabric::connect(const Group& group, const Gather& gather, const CommunicatorOptions& options) {
  const int ranks_per_host = options.shared_memory.empty() ? 1 : options.ranks_per_host;
  const int part = ranks_per_host > 0 ? placement_.topology.local_rank / ranks_per_host : 0;
  const int64_t host = int64_t{placement_.host} * world_.size() + part;
  const Words host_of = gather(host);
  const Hosts hosts = sort_into_hosts(group, host_of);
  const std::vector<int>& neighbours = hosts.at(host);
  const Rings rings{static_cast<int>(neighbours.size()), ring_chunk_bytes(group, hosts)};

  SharedRegion region(options.shared_memory, rings.bytes());
  const Words mapped = meet_in(region, neighbours, gather);
  warn_once(region.problem(), gather, options.log);

  const auto all_mapped = [&](const std::vector<int>& ranks) {
    return std::ranges::all_of(ranks, [&](int member) { return mapped.at(member) != 0; });
  };
  const bool any_rings = std::ranges::any_of(hosts, all_mapped, &Hosts::value_type::second);
  const bool rings_here = all_mapped(neighbours);
  const Words tags = gather(next_tag_.fetch_add(2));
  const auto address = [&](int member) { return Address{member, static_cast<int>(tags.at(member))}; };

  Wiring wiring{.chunk_bytes = any_rings ? rings.chunk_bytes : best_chunk_bytes(group.size())};
  for (const int peer : group.members) {
    wiring.hosts.push_back(host_of.at(peer));
    if (peer == rank()) {
      wiring.links.emplace_back();
    } else if (const int place = place_of(peer, neighbours); rings_here && place < rings.ranks) {
      wiring.links.push_back(rings.link(region.data(), place_of(rank(), neighbours), place));
    } else {
      wiring.links.push_back(make_link(world_, address(rank()), address(peer), wiring.chunk_bytes, group.size()));
    }
  }
  return wiring;
}

std::shared_ptr<std::byte> MpiFabric::share_memory(const Group& group, const Gather& gather, int64_t bytes,
                                                   const CommunicatorOptions& options) {
  SharedRegion region(options.shared_memory, bytes);
  const Words mapped = meet_in(region, group.members, gather);
  const bool all = std::ranges::all_of(mapped, [](const auto& each) { return each.second != 0; });
  return all ? region.data() : nullptr;
}

Fabric::Words MpiFabric::meet_in(SharedRegion& region, const std::vector<int>& sharers, const Gather& gather) const {
  const bool creates = sharers.size() > 1 && sharers.front() == rank();
  const int64_t spare_bytes = kSpareBytesPerRank * placement_.topology.local_size;
  const int64_t name = gather(creates ? region.create(spare_bytes) : SharedRegion::kNoName).at(sharers.front());
  if (!creates && name != SharedRegion::kNoName) region.open(name);
  return gather(region.data() != nullptr);
}

/// The lowest rank with a problem logs the warning for all, unless a rank has logged it before.
void MpiFabric::warn_once(const std::string& problem, const Gather& gather, const Logger& log) {
  enum Standing : uint8_t { kWarned, kHasProblem, kFine };
  const Standing own = problem.empty() ? kFine : kHasProblem;
  const Words standings = gather(warned_ ? kWarned : own);
  const auto& [speaker, standing] = *std::ranges::min_element(standings, {}, &Words::value_type::second);
  if (standing != kFine) warned_ = true;
  if (standing != kHasProblem || speaker != rank()) return;
  log.warn(fmt::format(
      "using MPI within this host, which is slower than shared memory: {}. Give the ranks a larger /dev/shm that they "
      "all share, for example with docker run --shm-size=1g",
      problem));
}

}  // namespace fsdp::mpi
