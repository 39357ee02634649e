#pragma once

#include <memory>

#include "kernels/backend.h"
#include "runtime/cuda/cuda_device.h"
#include "runtime/log.h"

namespace fsdp {

/// Makes the back end of one GPU. No launch waits for the GPU. `log` hears when a kernel takes a slow path.
/// The gradient of attention has the same bits every time only if the back end is `deterministic`.
std::unique_ptr<Backend> make_cuda_backend(std::unique_ptr<CudaDevice> device, bool deterministic, const Logger& log);

}  // namespace fsdp
