#pragma once

#include <condition_variable>
#include <deque>
#include <exception>
#include <list>
#include <mutex>
#include <thread>

#include "collectives/nccl/handle.h"
#include "collectives/signature.h"
#include "runtime/cuda/context.h"

namespace fsdp {

/// Watches the calls of all of a rank's NCCL communicators, from a thread of its own. Thread-safe.
///
/// A call that cannot finish spins on the GPU for good, and whatever waits for the GPU waits with it, be it an event, a
/// copy, an allocation or a launch into a full queue. So those waits have no deadlines of their own. Instead, this
/// aborts NCCL, which lets the GPU run dry, and leaves the reason with the device for the waiter to throw.
class Watchdog {
 public:
  struct Call {
    Signature signature;
    Event agreed;  // This host event says that all ranks have made the same call.
    Event done;
  };

  Watchdog(std::shared_ptr<CudaContext> context, Seconds timeout);
  ~Watchdog();

  void add(NcclHandle& handle, Communicator& host);
  void remove(NcclHandle& handle);
  void watch(NcclHandle& handle, Call call);

  /// Ends the device, the job and every communicator.
  void give_up(const std::exception_ptr& failure) noexcept;

 private:
  struct Watched {
    NcclHandle* handle;
    Communicator* host;
    std::deque<Call> calls;
    /// How long nothing but the GPUs has kept the first call waiting. It is counted in polls, so that a job that is
    /// stopped as a whole can go on.
    Seconds overdue{0};
  };

  void poll();
  void inspect(Watched& watched) const;
  void end_all(const std::exception_ptr& failure) noexcept;

  std::shared_ptr<CudaContext> context_;
  Seconds timeout_;
  std::mutex mutex_;
  std::list<Watched> watched_;
  bool stopping_ = false;
  std::condition_variable stop_;
  std::thread thread_;
};

}  // namespace fsdp
