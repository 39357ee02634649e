#include "kernels/cpu/workspace.h"

#include "kernels/cuda/workspace.h"
#include "kernels/elementwise/calls.h"

namespace fsdp::kernels::call {

int64_t ActivateBackward::cpu_workspace(const cpu::Context& /*context*/) const {
  return dbias.data != nullptr ? cpu::column_sums_bytes(rows, columns) : 0;
}

int64_t ActivateBackward::cuda_workspace() const {
  return dbias.data != nullptr ? cuda::column_sums_bytes(rows, columns, x.dtype) : 0;
}

}  // namespace fsdp::kernels::call
