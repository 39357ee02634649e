#pragma once

#include <memory>

#include "collectives/communicator.h"
#include "runtime/cuda/cuda_device.h"

namespace fsdp {

/// A communicator for the GPU of `host`'s only rank. Its calls are copies and kernels, so it needs neither NCCL nor a
/// network interface. `deterministic` is what it reports; its own results are the same either way.
std::unique_ptr<Communicator> make_single_rank_communicator(CudaDevice& device, std::unique_ptr<Communicator> host,
                                                            bool deterministic);

}  // namespace fsdp
