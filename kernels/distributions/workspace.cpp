#include "kernels/cuda/workspace.h"

#include "kernels/distributions/calls.h"

namespace fsdp::kernels::call {

int64_t LogSumExpColumns::cuda_workspace() const { return cuda::column_sums_bytes(rows, columns, DType::kFloat32); }

}  // namespace fsdp::kernels::call
