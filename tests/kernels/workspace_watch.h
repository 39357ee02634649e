#pragma once

#include "kernels/backend.h"

namespace fsdp::test {

/// Fails the test if a kernel takes more workspace than a dry run would set aside for it.
std::unique_ptr<Backend> watch_workspace(std::unique_ptr<Backend> backend, int threads = 1);

}  // namespace fsdp::test
