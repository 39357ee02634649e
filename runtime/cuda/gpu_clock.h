#pragma once

#include <cuda_runtime_api.h>

#include "runtime/stream.h"

namespace fsdp {

/// Stamps the streams of one GPU, which must be current. One thread at a time may use it.
///
/// CUDA tells only the time between two events, and that in fp32. So each stamp is measured from a recent origin: an
/// event that the host saw pass on an idle stream.
class GpuClock {
 public:
  GpuClock() = default;
  GpuClock(const GpuClock&) = delete;
  GpuClock& operator=(const GpuClock&) = delete;
  ~GpuClock();

  std::unique_ptr<Stamp> stamp(cudaStream_t stream);

  struct Origin;

 private:
  cudaStream_t idle_ = nullptr;
  std::shared_ptr<const Origin> origin_;
};

}  // namespace fsdp
