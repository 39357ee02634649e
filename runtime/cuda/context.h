#pragma once

#include <cuda_runtime_api.h>

#include <exception>
#include <mutex>
#include <vector>

#include "runtime/cuda/gpu_clock.h"

namespace fsdp {

/// What the streams and events of one device share. Thread-safe.
///
/// The GPU cannot be told to skip the work behind a failure, so nothing that it computes afterwards can be trusted.
/// Like CUDA's own errors, a failure therefore ends the whole device: every later wait throws it.
class CudaContext {
 public:
  explicit CudaContext(int ordinal) : ordinal_(ordinal) {}
  CudaContext(const CudaContext&) = delete;
  CudaContext& operator=(const CudaContext&) = delete;
  ~CudaContext();

  int ordinal() const { return ordinal_; }
  void activate() const;

  cudaEvent_t take_event();
  /// The event need not have been reached: a stream waits for the record that was the latest when it was told to.
  void give_back(cudaEvent_t event);

  /// Only the thread that records a timeline may use the clock.
  GpuClock& clock() { return clock_; }

  /// Marks the device as failed. Only the first failure is kept.
  void fail(std::exception_ptr failure) noexcept;
  void throw_if_failed() const;

 private:
  int ordinal_;
  GpuClock clock_;
  mutable std::mutex mutex_;
  std::vector<cudaEvent_t> free_events_;
  std::exception_ptr failure_;
};

}  // namespace fsdp
