#pragma once

#include <memory>

#include "kernels/backend.h"

namespace fsdp {

/// Returns the number of cores that this process may run on.
int usable_cores();

/// Makes a back end that computes on `threads` OpenMP threads. Only matmuls may round differently with another count.
std::unique_ptr<Backend> make_cpu_backend(int threads = 1);

}  // namespace fsdp
