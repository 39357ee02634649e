#pragma once

#include <list>
#include <mutex>

#include "collectives/host/job_status.h"
#include "collectives/mpi/world.h"

namespace fsdp::mpi {

/// Carries status messages between processes, in order. Any thread may use it, and nothing waits for another rank.
class StatusChannel {
 public:
  static constexpr int kTag = 0;

  explicit StatusChannel(World& world);

  void send_to_all(const StatusMessage& message);
  /// Applies the messages that have arrived to `status`.
  void deliver(JobStatus& status);
  bool all_sent();

 private:
  void post_receive();

  World& world_;
  std::mutex mutex_;
  Requests inbox_;
  std::list<Requests> outbox_;
};

}  // namespace fsdp::mpi
