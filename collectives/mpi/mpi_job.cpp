#include "collectives/mpi_job.h"

#include <cstdio>
#include <cstdlib>
#include <optional>
#include <utility>

#include "collectives/host/backoff.h"
#include "collectives/host/host_communicator.h"
#include "collectives/mpi/launcher.h"
#include "collectives/mpi/mpi_fabric.h"
#include "collectives/threads.h"
#include "runtime/check.h"

namespace fsdp {
namespace {

constexpr int kNobody = Communicator::kNobody;

// How long ranks wait for the silent ones once something has failed. Whoever gives up ends the job, so the rank with
// the best message must be the first.
constexpr Seconds kFailureGrace = std::chrono::seconds(3);
constexpr Seconds kPeerFailureGrace = std::chrono::seconds(10);
constexpr Seconds kBystanderGrace = std::chrono::seconds(15);

/// Returns the rank that reports if no other is heard from. Without a failure, that is the lowest rank to have
/// finished.
int speaker(const JobStatus& status) {
  const int reporter = status.reporter();
  return reporter != kNobody ? reporter : status.first_with(Ending::kSuccess);
}

/// A rank that has not finished and, if possible, is not waiting for another.
int straggler(const JobStatus& status) {
  const int first = status.first_with(Ending::kRunning);
  const int last = status.trace_stall(first);
  return status.ending(last) == Ending::kRunning ? last : first;
}

Seconds patience(const JobStatus& status, int rank, Seconds timeout) {
  const int first = speaker(status);
  switch (status.ending(first)) {
    case Ending::kFailure: return first == rank ? kFailureGrace : kBystanderGrace;
    case Ending::kPeerFailure: return first == rank ? kPeerFailureGrace : kBystanderGrace;
    default: return first == rank ? timeout : timeout + kBystanderGrace;
  }
}

/// Returns false if some rank stays silent.
bool hear_every_ending(mpi::MpiFabric& fabric, Seconds timeout) {
  const JobStatus& status = fabric.status();
  int last_speaker = kNobody;
  for (Backoff backoff;; backoff.pause()) {
    fabric.poll();
    if (status.first_with(Ending::kRunning) == kNobody && fabric.all_messages_sent()) return true;
    if (const int now = speaker(status); std::exchange(last_speaker, now) != now) backoff = {};
    if (backoff.waited() > patience(status, fabric.rank(), timeout))
      return status.first_with(Ending::kRunning) == kNobody;
  }
}

Outcome agree(mpi::MpiFabric& fabric, const Verdict& verdict, Seconds timeout) {
  fabric.finish(verdict);
  const bool stuck = !hear_every_ending(fabric, timeout);
  if (stuck) fabric.post({.kind = StatusMessage::Kind::kGiveUp});
  const JobStatus& status = fabric.status();
  Outcome outcome{.failed = stuck || status.reporter() != kNobody, .stuck = stuck, .message = verdict.message};
  if (verdict.ending == Ending::kFailure) outcome.message = fabric.locate(verdict.message);
  try {
    if (verdict.ending == Ending::kSuccess) status.throw_if_aborted(fabric.rank());
  } catch (const Error& error) {
    outcome.message = error.what();
  }
  outcome.report = outcome.failed && speaker(status) == fabric.rank();
  if (outcome.report && verdict.ending == Ending::kSuccess) {
    outcome.message = fmt::format(
        "rank {} had not finished {:g} s after rank {}. It may be stopped or stuck; if it is only slow, raise the "
        "timeout",
        straggler(status), timeout.count(), fabric.rank());
  }
  return outcome;
}

}  // namespace

struct MpiJob::State {
  void join(MPI_Comm communicator) {
    placement = mpi::find_placement(world.emplace(communicator));
    fabric = std::make_shared<mpi::MpiFabric>(*world, placement);
  }

  std::optional<mpi::World> world;  // This and the fabric are absent in a process that was started directly.
  std::shared_ptr<mpi::MpiFabric> fabric;
  mpi::Placement placement;
  Seconds timeout = CommunicatorOptions().timeout;
  std::optional<Outcome> outcome;
  std::optional<std::string> wrong_launch;  // Only connect() throws this, so help and exports work anywhere.
  int exceptions_at_birth = std::uncaught_exceptions();
};

MpiJob::MpiJob() : state_(std::make_unique<State>()) {
  if (mpi::World::exists()) {
    int initialised = 0;
    mpi::check(MPI_Initialized(&initialised), "MPI_Initialized");
    if (initialised == 0) mpi::undo_default_pinning();  // An application that starts MPI sees to its own cores.
    state_->join(MPI_COMM_WORLD);
  } else {
    state_->placement = mpi::find_placement();
  }
  if (topology().size == 1) state_->wrong_launch = mpi::explain_lone_rank();
}

MpiJob::MpiJob(int communicator) : state_(std::make_unique<State>()) { state_->join(MPI_Comm_f2c(communicator)); }

// Finalizing waits for every rank without a deadline, so it is safe only after all have concluded.
MpiJob::~MpiJob() {
  const bool unwinding = std::uncaught_exceptions() > state_->exceptions_at_birth;
  conclude(unwinding ? std::make_exception_ptr(Error("an exception ended its work")) : nullptr);
}

const Topology& MpiJob::topology() const { return state_->placement.topology; }

std::unique_ptr<Communicator> MpiJob::connect(const CommunicatorOptions& options) {
  if (state_->wrong_launch) fail("{}", *state_->wrong_launch);
  if (!state_->fabric) return make_single_rank(options);
  const Group all = Group::whole(topology().rank, topology().size);
  const auto bootstrap = make_host_communicator(state_->fabric, all, state_->fabric->bootstrap(), options);
  state_->timeout = options.timeout;
  // Callers choose `background` by their host's cores, and order their calls by it.
  bootstrap->barrier(options.background ? "connect with background threads" : "connect without background threads");
  return bootstrap->duplicate();
}

Outcome MpiJob::conclude(const std::exception_ptr& error) {
  if (state_->outcome) return *state_->outcome;
  const Verdict verdict(error);
  Outcome outcome{.failed = error != nullptr, .report = error != nullptr, .message = verdict.message};
  if (state_->fabric) {
    try {
      outcome = agree(*state_->fabric, verdict, state_->timeout);
    } catch (const std::exception& failure) {
      outcome = {.failed = true, .report = true, .stuck = true, .message = error ? verdict.message : failure.what()};
    }
    // mpirun wakes a stopped rank before it kills the job, so the rest may hear every ending after one has given up.
    // If they then finalize without that one, mpirun can crash.
    if (outcome.stuck || state_->fabric->status().given_up()) state_->world->abandon();
    if (!outcome.failed) state_->world->settle();
  }
  return state_->outcome.emplace(outcome);
}

void MpiJob::kill(int status) {
  std::fflush(nullptr);
  if (topology().local_size < topology().size) mpi::limit_launchers_wait();
  if (state_->world) MPI_Abort(MPI_COMM_WORLD, status);
  std::_Exit(status);
}

}  // namespace fsdp
