// A platform for finding out what a job would take, without its ranks, its devices or their memory.
#pragma once

#include "collectives/dry_communicator.h"
#include "platform/platform.h"

namespace fsdp {

struct DryJob {
  /// Describes a job whose `ranks` are spread evenly over `hosts` machines with this machine's cores. Without
  /// `threads`, each rank has its share of the cores.
  static DryJob on(Space space, int ranks, int hosts, std::optional<int> threads, bool deterministic);

  /// Returns typical rates for the job's kind of device.
  Rates rates(bool half_precision) const;

  Space space = Space::kHost;
  int threads = 1;
  DryRanks ranks;
};

Platform open_dry_platform(const DryJob& job, const Rates& rates);

}  // namespace fsdp
