#include "collectives/mpi/placement.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <span>
#include <thread>

#include "collectives/mpi/world.h"

namespace fsdp::mpi {
namespace {

/// What a rank tells the others on its host.
struct Resident {
  int rank = 0;
  cpu_set_t cores{};
};

Resident this_resident(int rank) {
  Resident resident{rank};
  if (sched_getaffinity(0, sizeof resident.cores, &resident.cores) == 0) return resident;
  // The machine has more cores than a cpu_set_t, which ignores those past its end.
  for (unsigned core = 0; core < std::thread::hardware_concurrency(); ++core) CPU_SET(core, &resident.cores);
  return resident;
}

/// `residents` are in rank order.
Placement place(const Resident& self, int size, std::span<const Resident> residents) {
  int most_sharing = 1;
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    const auto may_use = [&](const Resident& resident) { return CPU_ISSET(core, &resident.cores); };
    if (may_use(self))
      most_sharing = std::max(most_sharing, static_cast<int>(std::ranges::count_if(residents, may_use)));
  }
  const int allowed = std::max(1, CPU_COUNT(&self.cores));
  const auto local_rank = std::ranges::find(residents, self.rank, &Resident::rank) - residents.begin();
  return {.topology = {.rank = self.rank,
                       .size = size,
                       .local_rank = static_cast<int>(local_rank),
                       .local_size = static_cast<int>(residents.size()),
                       .cores = std::max(1, allowed / most_sharing),
                       .allowed_cores = allowed},
          .host = residents.front().rank};
}

}  // namespace

Placement find_placement() {
  const Resident self = this_resident(0);
  return place(self, 1, {&self, 1});
}

Placement find_placement(const World& world) {
  MPI_Comm host = MPI_COMM_NULL;
  check(MPI_Comm_split_type(world.communicator(), MPI_COMM_TYPE_SHARED, world.rank(), MPI_INFO_NULL, &host),
        "MPI_Comm_split_type");
  int local_size = 0;
  check(MPI_Comm_size(host, &local_size), "MPI_Comm_size");
  const Resident self = this_resident(world.rank());
  std::vector<Resident> residents(local_size);
  check(MPI_Allgather(&self, sizeof self, MPI_BYTE, residents.data(), sizeof self, MPI_BYTE, host), "MPI_Allgather");
  check(MPI_Comm_free(&host), "MPI_Comm_free");
  Placement placement = place(self, world.size(), residents);

  using Name = std::array<char, HOST_NAME_MAX + 1>;
  Name own{};
  gethostname(own.data(), own.size() - 1);
  std::vector<Name> names(world.size());
  check(MPI_Allgather(&own, sizeof own, MPI_BYTE, names.data(), sizeof own, MPI_BYTE, world.communicator()),
        "MPI_Allgather");
  for (const Name& name : names) placement.other_hosts.emplace_back(name.data());
  for (const Resident& resident : residents) placement.other_hosts[resident.rank].clear();
  return placement;
}

}  // namespace fsdp::mpi
