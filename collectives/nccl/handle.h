#pragma once

#include <nccl.h>

#include <atomic>
#include <functional>
#include <mutex>
#include <string_view>

#include "collectives/communicator.h"
#include "collectives/host/backoff.h"

namespace fsdp {

/// An ncclComm_t that another thread can abort at any time. That takes NCCL's non-blocking mode, in which a call may
/// return before it has enqueued anything. This class waits for that, and only for that.
///
/// That mode costs the host a thread for each call. The blocking mode has none, but it waits for the peers inside NCCL
/// with no deadline, both at the start and whenever a call is the first to need a connection.
class NcclHandle {
 public:
  using Call = std::function<ncclResult_t(ncclComm_t)>;

  /// Says why NCCL will run in its blocking mode after all, and how to avoid that. It is empty if NCCL will not.
  static std::string_view reason_to_block();

  /// Creates the NCCL communicator. Collective over `host`, which must outlive this. The rank's GPU must be current.
  NcclHandle(Communicator& host, Seconds timeout);
  NcclHandle(const NcclHandle&) = delete;
  NcclHandle& operator=(const NcclHandle&) = delete;
  /// Aborts the communicator, unless it was closed.
  ~NcclHandle() { abort(); }

  /// Makes one call of NCCL, or one group of them. Once this returns, the work is on its stream.
  void issue(std::string_view what, const Call& call) { issue(what, call, timeout_); }
  /// Throws if NCCL has met an error in the background. Any thread may ask.
  void throw_if_broken();

  /// Closes the communicator, once the stream is empty and all ranks are known to be closing. If that fails, it aborts.
  void close() noexcept;
  /// Makes the communicator's work on the GPU give up, with undefined results. Any thread may call it.
  void abort() noexcept;

 private:
  void issue(std::string_view what, const Call& call, Seconds timeout);
  /// Returns the communicator, or throws if it was aborted. The caller holds the mutex.
  ncclComm_t live();
  void check(ncclResult_t result, std::string_view what) const;
  bool in_progress(std::string_view what);
  void settle(std::string_view what, Seconds timeout);

  Communicator& host_;
  Seconds timeout_;
  std::timed_mutex mutex_;  // NCCL allows one thread inside a communicator.
  std::atomic<ncclComm_t> comm_ = nullptr;
};

}  // namespace fsdp
