#pragma once

#include "collectives/mpi_job.h"

namespace fsdp::mpi {

class World;

struct Placement {
  Topology topology;
  int host = 0;                          // The host's id, which is the lowest rank on it.
  std::vector<std::string> other_hosts;  // The name of each rank's host. Empty for ranks on this host.
};

/// Finds the placement of a process that is a job by itself.
Placement find_placement();
/// Finds this rank's placement in `world`. Collective.
Placement find_placement(const World& world);

}  // namespace fsdp::mpi
