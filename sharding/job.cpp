// The life of a job: its options, its start and its end, and how its failures reach the caller and the other ranks.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <new>
#include <tuple>

#include "collectives/threads.h"
#include "kernels/cpu/backend.h"
#include "runtime/check.h"
#include "sharding/cleanup.h"
#include "sharding/job_handle.h"
#include "sharding/memory_use.h"

namespace fsdp {
namespace {

static_assert(static_cast<int>(Logger::Level::kWarning) == FSDP_LOG_WARNING &&
              static_cast<int>(Logger::Level::kError) == FSDP_LOG_ERROR);
static_assert(static_cast<int>(Offload::kHost) == FSDP_OFFLOAD_HOST &&
              static_cast<int>(Offload::kDisk) == FSDP_OFFLOAD_DISK);

Logger make_logger(const fsdp_options& options, int rank) {
  const auto write = [log = options.log, data = options.log_data](Logger::Level level, const std::string& line) {
    if (log != nullptr) return log(data, static_cast<int32_t>(level), line.c_str());
    if (level != Logger::Level::kInfo) std::fprintf(stderr, "fsdp %s\n", line.c_str());
  };
  return {write, rank};
}

/// The engine checks the rest.
void check_options(const fsdp_options& options) {
  const auto [kind, number] = options.device;
  require(kind == kDLCUDA ? number >= -1 : kind == kDLCPU || static_cast<int>(kind) == 0,
          "the device is DLPack's type {}, number {}. Give kDLCPU, or kDLCUDA with a GPU's number or -1",
          static_cast<int>(kind), number);
  require(kind == kDLCUDA || options.stream == nullptr, "a stream was given, but the device is the CPU. Give kDLCUDA");
  require(options.threads >= 0 && options.timeout_seconds >= 0 && std::isfinite(options.timeout_seconds),
          "threads and timeout_seconds are {} and {}. Give positive numbers, or 0 for the defaults", options.threads,
          options.timeout_seconds);
  require(options.memory_budget >= 0, "memory_budget is {}. Give bytes, or 0 for no limit", options.memory_budget);
  require(options.reserved == 0, "the reserved field of fsdp_options is {}. Start from zeros", options.reserved);
  require(options.offload >= 0 && options.offload <= FSDP_OFFLOAD_DISK,
          "offload is {}. Give FSDP_OFFLOAD_NONE, FSDP_OFFLOAD_HOST or FSDP_OFFLOAD_DISK", options.offload);
  require(options.prefetch >= FSDP_NO_PREFETCH, "prefetch is {}. Give a number of units, or FSDP_NO_PREFETCH",
          options.prefetch);
}

PlatformOptions choose_platform(const Topology& topology, const fsdp_options& options, const Logger& log) {
  const auto [kind, number] = options.device;
  PlatformOptions platform = JobState::usual_options(topology, log);
  platform.device = kind == kDLCUDA ? DeviceChoice::kCuda : DeviceChoice::kCpu;
  if (kind == kDLCUDA && number >= 0) platform.local_rank = number;
  if (options.threads > 0) platform.threads = options.threads;
  if (options.timeout_seconds > 0) {
    platform.communication.timeout = std::chrono::duration<double>(options.timeout_seconds);
  }
  platform.deterministic = options.deterministic != 0;
  platform.stream = options.stream;
  return platform;
}

/// Returns what the engine does not compare between ranks by itself.
std::string summarize(const PlatformOptions& options) {
  return fmt::format("{}{}", options.device == DeviceChoice::kCuda ? "CUDA" : "the CPU",
                     options.deterministic ? ", deterministic" : "");
}

/// Applies the options that need a device.
std::unique_ptr<JobState> configured(std::unique_ptr<JobState> job, const fsdp_options& options) {
  Device& device = job->device();
  const auto [kind, number] = options.device;
  require(device.dry() || kind != kDLCUDA || number < 0 || number == device.ordinal(),
          "this process sees no GPU number {}. Give a lower one, or -1 to have one chosen", number);
  if (options.memory_budget > 0) device.budget().set_limit(options.memory_budget);

  EngineOptions engine{
      .seed = options.seed,
      .gradients = options.sum_gradients != 0 ? EngineOptions::Combine::kSum : EngineOptions::Combine::kMean,
      .shard_size = options.shard_size,
      .bucket_cap_bytes = options.bucket_cap_bytes,
      .offload = {.to = static_cast<Offload>(options.offload),
                  .folder = options.offload_folder != nullptr ? options.offload_folder : "",
                  .threads = device.dry() ? 1 : job->threads(),
                  .log = device.dry() ? Logger() : job->log()},
      .accumulate_in_place = false};  // fsdp_get_gradient promises that its first answer is to overwrite.
  if (options.prefetch != 0) engine.prefetch = std::max(options.prefetch, 0);
  if (options.alignment != 0) engine.alignment = options.alignment;
  job->configure(engine);
  return job;
}

bool ask_mpi(int (*question)(int*)) {
  int answer = 0;
  return question(&answer) == MPI_SUCCESS && answer != 0;
}

struct FailureReport {
  fsdp_status status;
  const char* message;  // It lives as long as the exception.
};

FailureReport report_failure(const std::exception_ptr& failure) noexcept {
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

}  // namespace

JobState& JobAccess::state(const Job& job) { return *job.handle_->state; }

Job JobAccess::make(std::unique_ptr<JobState> state) { return Job(std::move(state)); }

Job JobAccess::make(std::unique_ptr<JobState> state, const fsdp_options& options) {
  check_options(options);
  return Job(configured(std::move(state), options));
}

Job::Job(std::unique_ptr<JobState> state) : handle_(std::make_unique<fsdp_job>(*this)) {
  if (state) handle_->log = state->log();
  handle_->state = std::move(state);
}

Job::Job(fsdp_options options) : Job(std::unique_ptr<JobState>()) {
  check(handle_->start([&] {
    handle_->ranks.emplace();
    handle_->open(options);
  }));
}

Job::Job(MPI_Comm ranks, fsdp_options options) : Job(std::unique_ptr<JobState>()) {
  check(handle_->start([&] {
    handle_->join(ranks);
    handle_->open(options);
  }));
}

Job::Job(DryRun run, fsdp_options options) : Job(std::unique_ptr<JobState>()) {
  check(handle_->start([&] { handle_->open_dry(run, options); }));
}

Job::~Job() {
  if (handle_->ended) return;
  if (handle_->ranks && std::uncaught_exceptions() > exceptions_at_birth_) handle_->abort(nullptr);
  dependents_.clear();
  handle_->end();
  if (!handle_->ended) std::ignore = handle_.release();  // MPI or a callback still needs its memory.
}

void Job::run_on_threads(int ranks, const std::function<void(Job&)>& body, fsdp_options options) {
  check_options(options);
  require(options.stream == nullptr, "ranks that are threads cannot share a stream. Give none");
  const int cores = usable_cores();
  const auto place = [&](int rank) {
    return Topology{rank, ranks, rank, ranks, std::max(cores / std::max(ranks, 1), 1), cores};
  };
  const auto run_rank = [&](Communicator& host) {
    const Topology topology = place(host.rank());
    const Logger log = make_logger(options, host.rank());
    PlatformOptions platform = choose_platform(topology, options, log);
    platform.stream.reset();  // Ranks that share a GPU would wait for each other in its default stream.
    Job job(configured(std::make_unique<JobState>(host, topology, platform), options));
    job.handle_->log = log;
    try {
      body(job);
    } catch (...) {
      JobAccess::state(job).give_up(report_failure(std::current_exception()).message);
      throw;
    }
  };
  // Collectives run in the background even without a spare core, so that a test prefetches as a real job would.
  fsdp::run_on_threads(ranks, run_rank, choose_platform(place(0), options, {}).communication);
}

void Job::check(fsdp_status status) const {
  if (status == FSDP_OUT_OF_MEMORY) throw OutOfMemory(handle_->message());
  if (status == FSDP_PEER_ERROR) throw PeerError(handle_->message());
  if (status != FSDP_OK) throw Error(handle_->message());
}

void Job::attach(std::weak_ptr<JobHooks> hooks) {
  std::erase_if(handle_->hooks, [](const std::weak_ptr<JobHooks>& each) { return each.expired(); });
  handle_->hooks.push_back(std::move(hooks));
}

int Job::rank() const { return handle_->state->topology().rank; }

int Job::size() const { return handle_->state->topology().size; }

bool Job::on_gpu() const { return handle_->state->device().space() != Space::kHost; }

std::string Job::describe() const { return handle_->state->describe(); }

bool Job::sums_gradients() const { return handle_->state->engine_options().gradients == EngineOptions::Combine::kSum; }

void Job::all_reduce(std::span<double> values, Reduction reduction) {
  handle_->call([&](JobState& job) {
    const Engine& engine = job.engine();
    engine.host().all_reduce(Tensor::borrow(values), reduction, engine.groups().label("the caller's numbers")).wait();
  });
}

double Job::all_reduce(double value, Reduction reduction) {
  all_reduce(std::span(&value, 1), reduction);
  return value;
}

bool Job::any_rank(bool condition) {
  return handle_->call([&](JobState& job) { return job.engine().any_rank(condition); });
}

int64_t Job::peak_bytes() const {
  return handle_->call([](JobState& job) { return job.device().total_stats().reserved_bytes; });
}

fsdp_usage Job::usage() const {
  return handle_->call([](JobState& job) {
    const auto [device, host, disk] = memory_use_of(job.engine());
    return fsdp_usage{.size = sizeof(fsdp_usage),
                      .peak_bytes = device.total(),
                      .parameter_bytes = device.parameters,
                      .gradient_bytes = device.gradients,
                      .optimizer_bytes = device.optimizer,
                      .gathered_bytes = device.gathered,
                      .activation_bytes = device.activations,
                      .workspace_bytes = device.workspaces,
                      .host_bytes = host.total(),
                      .disk_bytes = disk.total(),
                      .sent_bytes = job.device().timeline().sent_bytes};
  });
}

}  // namespace fsdp

using namespace fsdp;

fsdp_status fsdp_job::status() const noexcept { return report_failure(failure).status; }

bool fsdp_job::is_over() const noexcept {
  try {
    state->host().throw_if_aborted();
    return false;
  } catch (const std::exception&) {
    return true;
  }
}

const char* fsdp_job::message() const noexcept { return report_failure(failure).message; }

void fsdp_job::run(const std::function<void(JobState&)>& body) {
  const bool nested = std::exchange(busy, true);
  const fsdp_status result = attempt([&] {
    require(!nested, "a callback made a call on its job. Make that call before or after");
    state->host().throw_if_aborted();
    body(*state);
  });
  busy = nested;
  // Memory may have run out between two collectives of one call.
  if (result == FSDP_OUT_OF_MEMORY) state->give_up(message());
  owner.check(result);
}

fsdp_status fsdp_job::start(const std::function<void()>& steps) noexcept {
  const fsdp_status result = attempt(steps);
  if (result != FSDP_OK && ranks) ignoring_failure([this] { ranks->conclude(failure); });
  return result;
}

void fsdp_job::join(MPI_Comm communicator) {
  require(ask_mpi(MPI_Initialized) && !ask_mpi(MPI_Finalized),
          "MPI is not running. Call MPI_Init_thread with MPI_THREAD_MULTIPLE first, and MPI_Finalize last");
  require(communicator != MPI_COMM_NULL && communicator != MPI_Comm(),
          "the communicator is null. Only its members make a job");
  int between_groups = 0;
  MPI_Comm_test_inter(communicator, &between_groups);
  require(between_groups == 0, "the communicator is between two groups. Merge them, or give one group's own");
  ranks.emplace(MPI_Comm_c2f(communicator));
}

void fsdp_job::open(const fsdp_options& options) {
  drops_information = options.log == nullptr;
  log = make_logger(options, ranks->topology().rank);
  check_options(options);
  const PlatformOptions platform = choose_platform(ranks->topology(), options, log);
  state = configured(std::make_unique<JobState>(*ranks, platform, summarize(platform)), options);
}

void fsdp_job::open_dry(DryRun run, const fsdp_options& options) {
  log = make_logger(options, 0);
  check_options(options);
  const DryJob job =
      DryJob::on(options.device.device_type == kDLCUDA ? Space::kDevice : Space::kHost, run.ranks, run.hosts,
                 options.threads > 0 ? std::optional(options.threads) : std::nullopt, options.deterministic != 0);
  state = configured(std::make_unique<JobState>(job, job.rates(false), log), options);
}

void fsdp_job::abort(const char* reason) noexcept {
  if (!state) return;
  if (reason != nullptr || !failure) {
    attempt([&] { throw Error(reason != nullptr ? reason : "its program gave up, as after an exception"); });
  }
  state->give_up(message());
}

fsdp_status fsdp_job::end() noexcept {
  const bool too_late = ranks && ask_mpi(MPI_Finalized);
  ended = !too_late && !busy;
  const fsdp_status result = attempt([&] {
    require(!too_late, "the job was destroyed after MPI_Finalize, so its memory is not freed. Destroy it before");
    require(!busy, "a callback tried to destroy its job. Destroy it after the callback returns");
    finish();
  });
  if (result != FSDP_OK) ignoring_failure([this] { log.error(message()); });
  return result;
}

/// Throws what the caller has not been told.
void fsdp_job::finish() {
  std::exception_ptr news;
  try {
    if (state) state->wait_for_save();
  } catch (const std::exception&) {
    news = std::current_exception();
  }
  if (ranks && state && failure) state->give_up(message());
  leases.clear();
  if (summoned) summoned->discard_edits();
  summoned.reset();
  state.reset();
  const Outcome outcome = ranks ? ranks->conclude(failure ? failure : news) : Outcome();
  if (news) std::rethrow_exception(news);
  if (outcome.failed && !failure) {
    throw PeerError(outcome.message.empty() ? "another rank has failed, or has not finished" : outcome.message);
  }
}
