#pragma once

#include <optional>
#include <string>

namespace fsdp::mpi {

/// Call this in a process that has turned out to be a job of one rank. If its launcher started it as one of several,
/// which would each train alone, this returns the error, with the launch line that works.
std::optional<std::string> explain_lone_rank();

/// Whether this process was started by a launcher through which MPI can reach the other ranks.
bool launcher_connects_ranks();

/// Unless it is told otherwise, mpirun pins each of one or two ranks to a single core, which suits programs without
/// threads. This gives such a rank the cores of its launcher instead. It leaves a binding that was asked for as it is.
/// Threads that exist already stay pinned.
void undo_default_pinning();

/// Call this before a job on several hosts aborts. mpirun then waits to hear from each host, and across a dead link
/// that takes as long as TCP does to give up, a quarter of an hour. If mpirun is this process's parent, this leaves a
/// process behind that kills it, should it still be there in a few seconds.
void limit_launchers_wait() noexcept;

}  // namespace fsdp::mpi
