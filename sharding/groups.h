#pragma once

#include <memory>
#include <string>

#include "collectives/communicator.h"

namespace fsdp {

/// An engine's communicators: one for each kind of traffic, so that none queues behind another.
///
/// Consecutive ranks form a sharding group, which holds the whole model once. Under hybrid sharding (HSDP) there are
/// several such groups. Ranks with the same index in their groups are then replicas, and hold the same shards.
struct Groups {
  /// Collective. Fails unless all ranks give the same `options`, a text that must include the shard size.
  Groups(Communicator& all, int shard_size, std::string_view options, Timeline& timeline);

  /// Returns memory that the sharding group shares, or null if any group cannot have it. Collective.
  std::shared_ptr<std::byte> share_memory(int64_t bytes) const;

  /// Adds the step, as in "unit h.3 at step 12". Labels are compared between ranks, and name a call that fails.
  std::string label(std::string_view what) const { return std::string(what) + " at step " + std::to_string(step); }

  /// The sharding group, for tensors in host memory.
  Communicator& shard_host() const { return own_shard_host ? *own_shard_host : *host; }

  std::unique_ptr<Communicator> host;            // All ranks, for tensors in host memory.
  std::unique_ptr<Communicator> gather, reduce;  // The sharding group.
  std::unique_ptr<Communicator> replicas;        // This and the next are null if there is one sharding group.
  std::unique_ptr<Communicator> own_shard_host;
  std::shared_ptr<uint64_t> sequence;  // The count of all these communicators' calls. See share_sequence.
  int64_t step = 1;
};

}  // namespace fsdp
