#pragma once

#include "kernels/convolution/calls.h"

namespace fsdp::kernels::cuda {

/// The allowance for cuDNN's own workspace.
int64_t cudnn_workspace_bytes(const call::ConvolutionShape& shape, DType dtype);

}  // namespace fsdp::kernels::cuda
