#include "kernels/causal_conv1d/workspace.h"

#include "kernels/cuda/workspace.h"

namespace fsdp::kernels::call {

/// Each run of tokens has its own sums for the weight's gradient, which sum_rows then adds.
int64_t CausalConv1dBackward::cuda_workspace() const {
  const int64_t runs = cuda::conv1d_runs(in.sequences), weights = in.channels * in.taps;
  return in_blocks({runs * weights * kFloatBytes, cuda::column_sums_bytes(runs, weights, DType::kFloat32)});
}

}  // namespace fsdp::kernels::call
