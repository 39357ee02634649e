// What NVIDIA's driver says of this machine. Asking it needs neither the CUDA back end nor CUDA's other libraries.
#pragma once

namespace fsdp {

bool has_nvidia_driver();

/// Whether this process has been given an NVIDIA GPU, whether or not that works. A GPU that a container, a scheduler or
/// CUDA_VISIBLE_DEVICES hides does not count.
bool has_nvidia_gpu();

}  // namespace fsdp
