#pragma once

#include <memory>

#include "kernels/backend.h"

namespace fsdp {

/// That this process may run on.
int usable_cores();

/// The CPU, computing on `threads` OpenMP threads. Only matrix products may round differently with another count.
std::unique_ptr<Backend> make_cpu_backend(int threads = 1);

}  // namespace fsdp
