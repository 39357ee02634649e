#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <vector>

#include "runtime/cuda/context.h"
#include "runtime/stream.h"

namespace fsdp {

class CudaStream final : public Stream {
 public:
  /// Streams of higher priority take multiprocessors first, as they come free.
  enum class Priority : uint8_t { kNormal, kHigh };

  /// Creates a CUDA stream, which does not synchronise with the default stream.
  CudaStream(std::shared_ptr<CudaContext> context, Priority priority);
  /// Wraps the caller's CUDA stream, which must outlive this object.
  CudaStream(std::shared_ptr<CudaContext> context, cudaStream_t borrowed);
  /// Waits for queued work.
  ~CudaStream() override;

  cudaStream_t handle() const { return handle_; }

  void* native_handle() override {
    context_->activate();
    return handle_;
  }

  Event record() override;
  std::unique_ptr<Stamp> stamp() override;
  /// The GPU can wait only for its own events. For any other, the host waits here.
  void wait(const Event& event) override;
  /// CUDA runs the tasks of all streams on one thread, so a task must neither use the device nor wait for it.
  void call(std::function<void()> task) override;
  /// May block the host if either side is host memory that is not pinned.
  void copy(void* to, const void* from, int64_t bytes) override;

  /// Makes the work so far valid only if `condition`, an event of the host, is reached without a failure. The GPU runs
  /// ahead regardless, but a host that waits for a later event, of this stream or of one that follows it, waits for
  /// both.
  void presume(const Event& condition);

 private:
  std::shared_ptr<CudaContext> context_;
  cudaStream_t handle_ = nullptr;
  bool owned_;
  uint64_t records_ = 0;
  std::vector<Event> conditions_;  // There is at most one condition for each host stream.
};

}  // namespace fsdp
