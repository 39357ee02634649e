#pragma once

#include <atomic>

#include "collectives/host/fabric.h"
#include "collectives/mpi/notice_mail.h"
#include "collectives/mpi/placement.h"
#include "collectives/mpi/shared_region.h"
#include "collectives/mpi/world.h"

namespace fsdp::mpi {

/// Links processes by rings in shared memory within a node, and by MPI otherwise.
class MpiFabric final : public Fabric {
 public:
  MpiFabric(World& world, const Placement& placement);

  /// Links all ranks by MPI, without a word between them. It carries the split that makes a job's real communicator.
  Wiring bootstrap();
  Wiring connect(const Group& group, const Gather& gather, const CommunicatorOptions& options) override;

  std::shared_ptr<std::byte> share_memory(const Group& group, const Gather& gather, int64_t bytes,
                                          const CommunicatorOptions& options) override;
  std::string other_host(int rank) const override { return placement_.other_hosts.at(rank); }
  void poll() override { mail_.deliver(own_board()); }
  bool all_notices_sent() { return mail_.all_sent(); }

 private:
  void publish(const Notice& notice) override { mail_.send_to_all(notice); }
  /// The first of the `sharers` makes the region, and the others open it. Returns who has it.
  Words meet_in(SharedRegion& region, const std::vector<int>& sharers, const Gather& gather) const;
  void warn_once(const std::string& problem, const Gather& gather, const Logger& log);

  World& world_;
  Placement placement_;
  NoticeMail mail_;
  // No tag is used twice, so no stray message of a failed call can reach a later communicator.
  int next_bootstrap_tag_ = NoticeMail::kTag + 1;
  std::atomic<int> next_tag_ = NoticeMail::kTag + 2;
  std::atomic<bool> warned_ = false;
};

}  // namespace fsdp::mpi
