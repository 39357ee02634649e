#include "sharding/groups.h"

#include <array>
#include <random>

#include "collectives/agreement.h"
#include "runtime/check.h"

namespace fsdp {

Groups::Groups(Communicator& all, int shard_size, std::string_view options, Timeline& timeline)
    : host(all.host().duplicate()) {
  require_agreement(*host, "the engine's options", std::string(options));
  if (shard_size == 0) shard_size = all.size();
  require(shard_size > 0 && all.size() % shard_size == 0,
          "{} ranks cannot be cut into sharding groups of {}. Choose a shard size that divides the number of ranks",
          all.size(), shard_size);
  gather = all.consecutive(shard_size);
  reduce = all.consecutive(shard_size);
  if (shard_size < all.size()) {
    replicas = all.strided(shard_size);
    own_shard_host = host->consecutive(shard_size);
    // The bits of hybrid sharding depend on its layout anyway.
    reduce->sum_by_hosts();
    replicas->sum_by_hosts();
  }

  // The sequence numbers start far from those of any other engine, and from zero.
  std::array<int64_t, 1> first_number{(int64_t{std::random_device()() | 1} << 30) + std::random_device()()};
  host->broadcast(Tensor::borrow(first_number), 0, "first sequence number").wait();
  sequence = std::make_shared<uint64_t>(first_number[0]);
  const auto enlist = [&](const std::unique_ptr<Communicator>& each, const char* name) {
    if (each == nullptr) return;
    each->share_sequence(sequence);
    each->report_to(timeline, name);
  };
  enlist(host, "host");
  enlist(gather, "gather");
  enlist(reduce, "reduce");
  enlist(replicas, "replicas");
  enlist(own_shard_host, "host of group");
}

std::shared_ptr<std::byte> Groups::share_memory(int64_t bytes) const {
  std::shared_ptr<std::byte> memory = gather->share_memory(bytes);
  if (replicas == nullptr) return memory;
  std::array<uint8_t, 1> any_without{memory == nullptr};
  host->all_reduce(Tensor::borrow(any_without), Reduction::kMax, "shared memory").wait();
  return any_without[0] != 0 ? nullptr : memory;
}

}  // namespace fsdp
