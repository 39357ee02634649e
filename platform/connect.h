#pragma once

#include "collectives/mpi_job.h"
#include "platform/platform.h"

namespace fsdp {

/// Connects the ranks as hosts, for open_platform, and settles the device and `background` in `options`. Collective: it
/// fails unless all ranks give the same `summary` of their options.
std::unique_ptr<Communicator> connect(MpiJob& job, PlatformOptions& options, const std::string& summary);

}  // namespace fsdp
