// What the users of cuDNN share.
#pragma once

#include <cudnn.h>

#include <memory>
#include <string_view>

#include "kernels/cuda/nvrtc.h"
#include "runtime/check.h"

namespace fsdp::kernels::cuda {

inline void check(cudnnStatus_t status, std::string_view what) {
  if (status != CUDNN_STATUS_SUCCESS) fail("{} failed: {}", what, cudnnGetErrorString(status));
}

/// The handle is made on first use, so that a run that needs none of cuDNN's engines never loads them.
class CudnnHandle {
 public:
  cudnnHandle_t get() {
    if (!handle_) {
      load_nvrtc();
      cudnnHandle_t created = nullptr;
      check(cudnnCreate(&created), "cudnnCreate");
      handle_.reset(created);
    }
    return handle_.get();
  }

  /// Returns the handle for a call that enqueues work.
  cudnnHandle_t on(cudaStream_t stream) {
    check(cudnnSetStream(get(), stream), "cudnnSetStream");
    return get();
  }

 private:
  std::unique_ptr<cudnnContext, decltype(&cudnnDestroy)> handle_{nullptr, cudnnDestroy};
};

}  // namespace fsdp::kernels::cuda
