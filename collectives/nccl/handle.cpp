#include "collectives/nccl/handle.h"

#include <cstdlib>

#include "runtime/check.h"

namespace fsdp {
namespace {

using namespace std::chrono_literals;

/// Closing waits this long, which is enough for what this rank has sent to leave it.
constexpr auto kClosePatience = 2s;

/// A thread that stays inside NCCL for this long is blocked by the very work that an abort would end.
constexpr auto kAbortPatience = 2s;

bool hangs_unless_blocking() {
  int version = 0;
  return ncclGetVersion(&version) == ncclSuccess && version / 100 == NCCL_VERSION(2, 26, 0) / 100;
}

}  // namespace

std::string_view NcclHandle::reason_to_block() {
  if (hangs_unless_blocking()) return "NCCL 2.26 hangs in its other mode, so use a later release";
  const char* setting = std::getenv("NCCL_COMM_BLOCKING");  // NCCL prefers it to the configuration.
  return setting != nullptr && std::string_view(setting) == "1" ? "NCCL_COMM_BLOCKING=1 asks for that, so unset it"
                                                                : "";
}

NcclHandle::NcclHandle(Communicator& host, Seconds timeout) : host_(host), timeout_(timeout) {
  ncclUniqueId id{};
  if (host.rank() == 0) check(ncclGetUniqueId(&id), "ncclGetUniqueId");
  host.broadcast(Tensor::borrow(&id, sizeof id, DType::kUInt8), 0, "NCCL's id").wait();

  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = hangs_unless_blocking() ? 1 : 0;
  ncclComm_t comm = nullptr;
  const ncclResult_t result = ncclCommInitRankConfig(&comm, host.size(), id, host.rank(), &config);
  comm_ = comm;
  try {
    check(result, "ncclCommInitRankConfig");
    settle("ncclCommInitRankConfig", timeout);
  } catch (const std::exception& error) {
    host.abort(error.what());  // NCCL's abort may wait for the peers to call theirs.
    abort();
    throw;
  }
}

void NcclHandle::issue(std::string_view what, const Call& call, Seconds timeout) {
  {
    const std::scoped_lock lock(mutex_);
    const ncclResult_t result = call(live());
    if (result == ncclSuccess) return;
    check(result, what);
  }
  settle(what, timeout);
}

void NcclHandle::throw_if_broken() {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (lock.owns_lock()) in_progress("NCCL");
}

void NcclHandle::close() noexcept {
  try {
    issue("ncclCommFinalize", ncclCommFinalize, kClosePatience);
    const std::scoped_lock lock(mutex_);
    if (ncclComm_t comm = comm_.exchange(nullptr)) check(ncclCommDestroy(comm), "ncclCommDestroy");
  } catch (const std::exception&) {
    abort();
  }
}

void NcclHandle::abort() noexcept {
  const std::unique_lock lock(mutex_, std::chrono::system_clock::now() + kAbortPatience);
  if (ncclComm_t comm = comm_.exchange(nullptr)) ncclCommAbort(comm);
}

ncclComm_t NcclHandle::live() {
  ncclComm_t comm = comm_;
  if (comm == nullptr) host_.throw_if_aborted();
  require(comm != nullptr, "the NCCL communicator was aborted");
  return comm;
}

void NcclHandle::check(ncclResult_t result, std::string_view what) const {
  if (result == ncclSuccess || result == ncclInProgress) return;
  fail("{} failed: {}. {} (NCCL_DEBUG=WARN shows more){}", what, ncclGetErrorString(result), ncclGetLastError(comm_),
       result == ncclSystemError ? ". In a container, /dev/shm may be too small: raise --shm-size" : "");
}

bool NcclHandle::in_progress(std::string_view what) {
  ncclResult_t state = ncclSuccess;
  check(ncclCommGetAsyncError(live(), &state), "ncclCommGetAsyncError");
  check(state, what);
  return state == ncclInProgress;
}

void NcclHandle::settle(std::string_view what, Seconds timeout) {
  for (Backoff backoff;; backoff.pause()) {
    if (const std::scoped_lock lock(mutex_); !in_progress(what)) return;
    if (backoff.spinning()) continue;
    host_.throw_if_aborted();
    require(backoff.waited() < timeout,
            "{} did not return within the timeout of {:g} s. Check that the GPUs can reach each other: NCCL_DEBUG=INFO "
            "shows which links it tries",
            what, timeout.count());
  }
}

}  // namespace fsdp
