#pragma once

#include <memory>

#include "collectives/host/link.h"
#include "collectives/mpi/world.h"

namespace fsdp::mpi {

/// One end of a link. No two communicators of a rank receive under the same tag.
struct Address {
  int rank = 0;
  int tag = 0;
};

/// The chunk size that makes up for a network's cost per message, within a few MiB of staging for a group of `ranks`.
int64_t best_chunk_bytes(int ranks);

/// In a smaller group, each link has more chunks on their way at once.
std::unique_ptr<Link> make_link(World& world, Address own, Address peer, int64_t chunk_bytes, int ranks);

}  // namespace fsdp::mpi
