#include "collectives/nccl/watchdog.h"

#include <algorithm>
#include <vector>

#include "runtime/check.h"
#include "runtime/cuda/check.h"

namespace fsdp {
namespace {

constexpr auto kPollPeriod = std::chrono::milliseconds(20);

std::string message_of(const std::exception_ptr& failure) {
  try {
    std::rethrow_exception(failure);
  } catch (const std::exception& error) {
    return error.what();
  }
}

}  // namespace

Watchdog::Watchdog(std::shared_ptr<CudaContext> context, Seconds timeout)
    : context_(std::move(context)), timeout_(timeout), thread_([this] { poll(); }) {}

Watchdog::~Watchdog() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  stop_.notify_one();
  thread_.join();
}

void Watchdog::add(NcclHandle& handle, Communicator& host) {
  const std::scoped_lock lock(mutex_);
  watched_.push_back({&handle, &host});
}

void Watchdog::remove(NcclHandle& handle) {
  const std::scoped_lock lock(mutex_);
  watched_.remove_if([&](const Watched& watched) { return watched.handle == &handle; });
}

void Watchdog::watch(NcclHandle& handle, Call call) {
  const std::scoped_lock lock(mutex_);
  std::ranges::find(watched_, &handle, &Watched::handle)->calls.push_back(std::move(call));
}

void Watchdog::give_up(const std::exception_ptr& failure) noexcept {
  const std::scoped_lock lock(mutex_);
  end_all(failure);
}

void Watchdog::poll() {
  std::unique_lock lock(mutex_);
  while (!stop_.wait_for(lock, kPollPeriod, [&] { return stopping_; })) {
    try {
      for (Watched& watched : watched_) inspect(watched);
    } catch (const std::exception&) {
      end_all(std::current_exception());
    }
  }
}

void Watchdog::inspect(Watched& watched) const {
  // The host has its own deadline for a rank that stays away, and can say which one it is.
  for (; !watched.calls.empty() && watched.calls.front().agreed.ready();
       watched.calls.pop_front(), watched.overdue = {}) {
    const Call& call = watched.calls.front();
    call.agreed.wait();
    watched.host->throw_if_aborted();  // A peer that aborts can let a call finish with garbage.
    if (call.done.ready()) continue;

    watched.handle->throw_if_broken();
    watched.overdue += kPollPeriod;
    require(watched.overdue <= timeout_,
            "{} did not finish on the GPU within the timeout of {:g} s, although every rank has called it. A GPU or a "
            "link may have failed; if one is only slow, raise the timeout",
            to_string(call.signature), timeout_.count());
    return;
  }
}

void Watchdog::end_all(const std::exception_ptr& failure) noexcept {
  context_->fail(failure);  // This comes first, so that nobody takes the end of the GPU's work for success.
  std::vector<std::jthread> aborts;
  for (Watched& watched : watched_) {
    watched.host->abort(message_of(failure));
    watched.calls.clear();
    // The aborts run at once, since an abort waits for the GPU, which another communicator's call may be holding up.
    aborts.emplace_back([this, &watched] {
      discard(cudaSetDevice(context_->ordinal()));
      watched.handle->abort();
    });
  }
}

}  // namespace fsdp
