#pragma once

#include <chrono>
#include <string>

#include "runtime/log.h"

namespace fsdp {

struct CommunicatorOptions {
  /// How long a call waits for a rank that makes no progress.
  std::chrono::duration<double> timeout = std::chrono::minutes(10);

  /// Whether calls run on a thread of their own, beside the caller. Between hosts that hides the network. Within a
  /// host a collective is itself work for a core, so it pays only if one is spare. All ranks must agree.
  bool background = true;

  Logger log;

  /// The folder in which the processes of a host share memory. Without one, they use MPI.
  std::string shared_memory = "/dev/shm";

  /// If positive, cuts each host into parts of this many ranks, which use MPI between them as separate hosts would.
  int ranks_per_host = 0;
};

}  // namespace fsdp
