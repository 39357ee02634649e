#pragma once

#include <atomic>

#include "collectives/host/fabric.h"
#include "collectives/mpi/placement.h"
#include "collectives/mpi/shared_region.h"
#include "collectives/mpi/status_channel.h"
#include "collectives/mpi/world.h"

namespace fsdp::mpi {

/// Links processes by rings in shared memory within a host, and by MPI otherwise.
class MpiFabric final : public Fabric {
 public:
  MpiFabric(World& world, const Placement& placement);

  /// Links all ranks by MPI, without communicating. These links carry the split that makes a job's real communicator.
  Wiring bootstrap();
  Wiring connect(const Group& group, const Gather& gather, const CommunicatorOptions& options) override;

  std::shared_ptr<std::byte> share_memory(const Group& group, const Gather& gather, int64_t bytes,
                                          const CommunicatorOptions& options) override;
  std::string other_host(int rank) const override { return placement_.other_hosts.at(rank); }
  void poll() override { channel_.deliver(own_status()); }
  bool all_messages_sent() { return channel_.all_sent(); }

 private:
  void publish(const StatusMessage& message) override { channel_.send_to_all(message); }
  /// The first of the `sharers` makes the region, and the others open it. Returns, for each rank, whether it has mapped
  /// it.
  Words meet_in(SharedRegion& region, const std::vector<int>& sharers, const Gather& gather) const;
  void warn_once(const std::string& problem, const Gather& gather, const Logger& log);

  World& world_;
  Placement placement_;
  StatusChannel channel_;
  // No tag is used twice, so no stray message of a failed call can reach a later communicator.
  int next_bootstrap_tag_ = StatusChannel::kTag + 1;
  std::atomic<int> next_tag_ = StatusChannel::kTag + 2;
  std::atomic<bool> warned_ = false;
};

}  // namespace fsdp::mpi
