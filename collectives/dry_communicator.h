#pragma once

#include "collectives/communicator.h"
#include "runtime/dry_device.h"

namespace fsdp {

/// One rank of a job that is not there, and how that job would communicate.
struct DryRanks {
  int rank = 0;
  int size = 1;
  bool background = false;     // This applies to the CPU. See CommunicatorOptions.
  bool deterministic = false;  // This applies to GPUs.
  int per_host = 1;            // Each host has this many consecutive ranks.

  bool one_host() const { return per_host >= size; }
};

/// A dry communicator moves nothing, so the host sees its own values come back, as if all ranks were alike. It takes
/// the memory that a real one would. It splits only into consecutive or strided groups, since it cannot ask other ranks
/// for their colors.
std::unique_ptr<Communicator> make_dry_communicator(DryDevice& device, const DryRanks& ranks);

}  // namespace fsdp
