#pragma once

#include <memory>

#include "runtime/device.h"

namespace fsdp {

/// Returns the CPU as a device. Its compute stream is inline: kernels run on the calling thread and its OpenMP team.
std::unique_ptr<Device> make_cpu_device();

}  // namespace fsdp
