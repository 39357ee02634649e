#include "kernels/cuda/workspace.h"

#include "kernels/pooling/calls.h"

namespace fsdp::kernels::call {

int64_t Pool::cuda_workspace() const {
  if (winners.data != nullptr) return 0;
  return cuda::column_sums_bytes(shape.down.inputs * shape.across.inputs, shape.channels, x.dtype, shape.batch);
}

int64_t GateChannelsBackward::cuda_workspace() const {
  return cuda::column_sums_bytes(pixels, channels, x.dtype, batch);
}

}  // namespace fsdp::kernels::call
