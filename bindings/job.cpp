// The life of a job, and how its failures reach the caller and the other ranks.
#include <cstdio>
#include <new>

#include "bindings/arguments.h"
#include "bindings/guest.h"
#include "runtime/check.h"
#include "sharding/cleanup.h"
#include "sharding/memory_use.h"

namespace fsdp::bindings {
namespace {

static_assert(static_cast<int>(Logger::Level::kWarning) == FSDP_LOG_WARNING &&
              static_cast<int>(Logger::Level::kError) == FSDP_LOG_ERROR);

constexpr size_t kFirstOptionsSize = offsetof(fsdp_options, reserved) + sizeof(int32_t);

struct Report {
  fsdp_status status;
  const char* message;  // It lives as long as the exception.
};

Report report(const std::exception_ptr& failure) noexcept {
  try {
    if (failure) std::rethrow_exception(failure);
    return {FSDP_OK, ""};
  } catch (const OutOfMemory& error) {
    return {FSDP_OUT_OF_MEMORY, error.what()};
  } catch (const std::bad_alloc&) {
    return {FSDP_OUT_OF_MEMORY, "out of host memory. More ranks, or offload to disk, leave each less to hold"};
  } catch (const PeerError& error) {
    return {FSDP_PEER_ERROR, error.what()};
  } catch (const std::exception& error) {
    return {FSDP_ERROR, error.what()};
  } catch (...) {
    return {FSDP_ERROR, "a callback threw something that is no std::exception"};
  }
}

template <class Body>
fsdp_status attempt(fsdp_job& job, const Body& body) noexcept {
  try {
    body();
    job.failure = nullptr;
  } catch (...) {
    job.failure = std::current_exception();
  }
  return report(job.failure).status;
}

/// A save that is under way does not depend on what the ranks do next, so it may finish.
void give_up(Guest& guest, const char* reason) noexcept {
  if (guest.writer) ignoring_failure([&] { guest.writer->wait(); });
  guest.platform.communicator->abort(reason);
}

bool is_over(const Guest& guest) noexcept {
  try {
    guest.host().throw_if_aborted();
    return false;
  } catch (const std::exception&) {
    return true;
  }
}

Logger make_logger(const fsdp_options& options, int rank) {
  const auto write = [log = options.log, data = options.log_data](Logger::Level level, const std::string& line) {
    if (log != nullptr) return log(data, static_cast<int32_t>(level), line.c_str());
    if (level != Logger::Level::kInfo) std::fprintf(stderr, "fsdp %s\n", line.c_str());
  };
  return {write, rank};
}

bool ask_mpi(int (*question)(int*)) {
  int answer = 0;
  return question(&answer) == MPI_SUCCESS && answer != 0;
}

fsdp_options read_options(const fsdp_options* given) {
  return given != nullptr ? read_sized(given, kFirstOptionsSize, "fsdp_options") : fsdp_options();
}

template <class Start>
fsdp_status create(fsdp_job** job, const Start& start) {
  if (job == nullptr) return FSDP_ERROR;
  *job = new (std::nothrow) fsdp_job;
  if (*job == nullptr) return FSDP_OUT_OF_MEMORY;
  const fsdp_status status = attempt(**job, start);
  // The others would wait for this rank until it is destroyed.
  if (status != FSDP_OK && (*job)->ranks) ignoring_failure([&] { (*job)->ranks->conclude((*job)->failure); });
  return status;
}

void start(fsdp_job& job, MPI_Comm ranks, const fsdp_options* given) {
  require(ask_mpi(MPI_Initialized) && !ask_mpi(MPI_Finalized),
          "MPI is not running. Call MPI_Init_thread with MPI_THREAD_MULTIPLE first, and MPI_Finalize last");
  require(ranks != MPI_COMM_NULL && ranks != MPI_Comm(), "the communicator is null. Only its members make a job");
  int between_groups = 0;
  MPI_Comm_test_inter(ranks, &between_groups);
  require(between_groups == 0, "the communicator is between two groups. Merge them, or give one group's own");

  // The ranks join first, so that they hear of it if one has options that are refused.
  job.ranks.emplace(MPI_Comm_c2f(ranks));
  const fsdp_options options = read_options(given);
  job.log = make_logger(options, job.ranks->topology().rank);
  job.guest.emplace(*job.ranks, options, job.log);
}

/// Throws what the caller has not been told.
void finish(fsdp_job& job) {
  std::exception_ptr news;
  try {
    if (job.guest && job.guest->writer) job.guest->writer->wait();
  } catch (const std::exception&) {
    news = std::current_exception();
  }
  if (job.guest && job.failure) give_up(*job.guest, report(job.failure).message);
  job.guest.reset();
  const Outcome outcome = job.ranks ? job.ranks->conclude(job.failure ? job.failure : news) : Outcome();
  if (news) std::rethrow_exception(news);
  if (outcome.failed && !job.failure) {
    throw PeerError(outcome.message.empty() ? "another rank has failed, or has not finished" : outcome.message);
  }
}

}  // namespace

fsdp_status run(fsdp_job* job, const std::function<void(Guest&)>& body) noexcept {
  if (job == nullptr || !job->guest) return FSDP_ERROR;
  const bool nested = std::exchange(job->busy, true);
  const fsdp_status status = attempt(*job, [&] {
    require(!nested, "a callback made a call on its job. Make that call before or after");
    job->guest->host().throw_if_aborted();
    body(*job->guest);
  });
  job->busy = nested;
  // It may have struck between two collectives of one call.
  if (status == FSDP_OUT_OF_MEMORY) give_up(*job->guest, fsdp_error(job));
  return status == FSDP_ERROR && is_over(*job->guest) ? FSDP_JOB_FAILED : status;
}

}  // namespace fsdp::bindings

using namespace fsdp;
using namespace fsdp::bindings;

const char* fsdp_version() { return FSDP_VERSION; }

fsdp_status fsdp_create(MPI_Comm ranks, const fsdp_options* options, fsdp_job** job) {
  return create(job, [&] { start(**job, ranks, options); });
}

fsdp_status fsdp_create_dry(int32_t ranks, int32_t hosts, const fsdp_options* options, fsdp_job** job) {
  return create(job, [&] {
    const fsdp_options own = read_options(options);
    (*job)->log = make_logger(own, 0);
    (*job)->guest.emplace(ranks, hosts, own, (*job)->log);
  });
}

fsdp_status fsdp_destroy(fsdp_job* job) {
  if (job == nullptr) return FSDP_OK;
  const bool too_late = job->ranks && ask_mpi(MPI_Finalized);
  const bool possible = !too_late && !job->busy;
  const fsdp_status status = attempt(*job, [&] {
    require(!too_late, "the job was destroyed after MPI_Finalize, so its memory is not freed. Destroy it before");
    require(!job->busy, "a callback tried to destroy its job. Destroy it after the callback returns");
    finish(*job);
  });
  if (status != FSDP_OK) ignoring_failure([&] { job->log.error(fsdp_error(job)); });
  if (possible) delete job;
  return status;
}

fsdp_status fsdp_abort(fsdp_job* job, const char* reason) {
  if (job == nullptr || !job->guest) return FSDP_ERROR;
  if (reason != nullptr || !job->failure) {
    attempt(*job, [&] { throw Error(reason != nullptr ? reason : "its program gave up, as after an exception"); });
  }
  give_up(*job->guest, fsdp_error(job));
  return FSDP_OK;
}

const char* fsdp_error(const fsdp_job* job) {
  return job == nullptr ? "the job is null. Pass the one that fsdp_create made" : report(job->failure).message;
}

fsdp_status fsdp_get_device(fsdp_job* job, DLDevice* device) {
  return call(job,
              [&](Guest& guest) { dereference(device, "device") = to_dlpack(guest.device(), guest.device().space()); });
}

fsdp_status fsdp_get_peak_bytes(fsdp_job* job, int64_t* bytes) {
  return call(job, [&](Guest& guest) { dereference(bytes, "bytes") = guest.device().total_stats().reserved_bytes; });
}

fsdp_status fsdp_get_usage(fsdp_job* job, fsdp_usage* usage) {
  return call(job, [&](Guest& guest) {
    const size_t size = dereference(usage, "usage").size;
    require(size >= sizeof *usage, "the size in fsdp_usage is {}. Set it to sizeof(fsdp_usage)", size);
    const auto [device, host, disk] = MemoryUse::of(guest.engine);
    *usage = {.size = size,
              .peak_bytes = device.total(),
              .parameter_bytes = device.parameters,
              .gradient_bytes = device.gradients,
              .optimizer_bytes = device.optimizer,
              .gathered_bytes = device.gathered,
              .activation_bytes = device.activations,
              .workspace_bytes = device.workspaces,
              .host_bytes = host.total(),
              .disk_bytes = disk.total(),
              .sent_bytes = guest.device().timeline().sent_bytes};
  });
}
