#pragma once

namespace fsdp::mpi {

/// For a job on several hosts that is about to abort. mpirun then waits to hear from each host, and across a dead link
/// that takes as long as TCP does to give up, a quarter of an hour. If mpirun is this process's parent, this leaves a
/// process behind that kills it, should it still be there in a few seconds.
void limit_launchers_wait() noexcept;

}  // namespace fsdp::mpi
