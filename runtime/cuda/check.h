#pragma once

#include <cuda_runtime_api.h>

#include <string_view>

namespace fsdp {

/// Throws unless `status` is success. `what` names the call.
void check(cudaError_t status, std::string_view what);

/// Ignores the status of a call that releases something in a destructor. Such calls fail only on a GPU that has failed
/// already, which every wait reports.
void discard(cudaError_t status) noexcept;

}  // namespace fsdp
