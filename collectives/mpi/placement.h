#pragma once

#include "collectives/mpi_job.h"

namespace fsdp::mpi {

class World;

struct Placement {
  Topology topology;
  int node = 0;                          // The lowest rank on it.
  std::vector<std::string> other_hosts;  // By rank. Empty for those on this node.
};

/// Of a process that is a job by itself.
Placement find_placement();
/// Collective.
Placement find_placement(const World& world);

}  // namespace fsdp::mpi
