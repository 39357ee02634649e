// What stands behind an fsdp_job, and the door through which every C call passes.
#pragma once

#include <list>
#include <map>

#include "collectives/mpi_job.h"
#include "fsdp/fsdp.h"
#include "platform/platform.h"
#include "sharding/checkpoint/checkpoint_writer.h"

namespace fsdp::bindings {

/// An engine in someone else's program.
struct Guest {
  Guest(MpiJob& ranks, const fsdp_options& options, const Logger& destination);
  /// A dry run.
  Guest(int ranks, int hosts, const fsdp_options& options, const Logger& destination);

  Device& device() const { return platform.backend->device(); }
  Communicator& host() const { return platform.communicator->host(); }
  /// Null until it has a group.
  Optimizer* optimizer_or_null() { return optimizer ? &*optimizer : nullptr; }

  Logger log;
  PlatformOptions platform_options;
  std::unique_ptr<Communicator> connection;  // Null in a dry run.
  Platform platform;
  Engine engine;

  std::map<UnitId, std::vector<Lease>> leases;
  std::list<Shape> buffer_shapes;  // The caller has pointers into them.

  std::optional<Optimizer> optimizer;
  bool started = false;  // By a step or a load, after which the optimizer takes no more groups.

  std::optional<CheckpointWriter> writer;
  std::string writer_settings;
  std::string loaded_extra;
};

/// Runs `body` unless the job is unusable, and turns its exception into a status and a message.
fsdp_status run(fsdp_job* job, const std::function<void(Guest&)>& body) noexcept;

/// Likewise, where making the std::function could itself throw.
template <class Body>
fsdp_status call(fsdp_job* job, const Body& body) noexcept {
  return run(job, std::cref(body));
}

}  // namespace fsdp::bindings

struct fsdp_job {  // NOLINT(readability-identifier-naming)
  fsdp::Logger log;
  std::optional<fsdp::MpiJob> ranks;
  std::optional<fsdp::bindings::Guest> guest;  // Absent if creation failed.
  std::exception_ptr failure;                  // Of the last call.
  bool busy = false;
};
