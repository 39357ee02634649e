#include "fsdp/process.h"

#include <new>

#include "runtime/check.h"
#include "sharding/job_state.h"

namespace fsdp {
namespace {

std::string with_memory_advice(const std::string& message, const std::exception_ptr& failure, std::string_view advice) {
  try {
    if (failure && !advice.empty()) std::rethrow_exception(failure);
  } catch (const OutOfMemory&) {
    return fmt::format("{}. {}", message, advice);
  } catch (const std::bad_alloc&) {
    return fmt::format("out of host memory. {}", advice);
  } catch (const std::exception&) {
    return message;
  }
  return message;
}

}  // namespace

struct Process::State {
  MpiJob ranks;
  Logger log;
  DownloadListener listener;
};

Process::Process(LogSink log, DownloadListener listener) : state_(std::make_unique<State>()) {
  state_->log = Logger::to(std::move(log), rank());
  state_->listener = std::move(listener);
}

Process::~Process() = default;

int Process::rank() const { return state_->ranks.topology().rank; }

int Process::size() const { return state_->ranks.topology().size; }

Job Process::connect(const ConnectOptions& options) {
  require(options.threads.value_or(1) >= 1 && options.timeout_seconds > 0,
          "threads and timeout_seconds are {} and {}. Give positive numbers", options.threads.value_or(1),
          options.timeout_seconds);
  PlatformOptions platform = JobState::usual_options(state_->ranks.topology(), state_->log);
  platform.device = options.device;
  platform.threads = options.threads.value_or(platform.threads);
  platform.deterministic = options.deterministic;
  platform.communication.timeout = std::chrono::duration<double>(options.timeout_seconds);
  auto job = std::make_unique<JobState>(state_->ranks, platform, options.summary);
  job->download_listener = state_->listener;
  return JobAccess::make(std::move(job));
}

Process::Outcome Process::conclude(const std::exception_ptr& failure, std::string_view memory_advice) {
  const fsdp::Outcome outcome = state_->ranks.conclude(failure);
  if (outcome.report) state_->log.error(with_memory_advice(outcome.message, failure, memory_advice));
  return {outcome.failed, outcome.stuck};
}

void Process::kill(int status) { state_->ranks.kill(status); }

}  // namespace fsdp
