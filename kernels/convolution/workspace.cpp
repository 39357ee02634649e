#include "kernels/convolution/workspace.h"

#include <algorithm>

#include "kernels/convolution/cpu.h"
#include "kernels/cuda/workspace.h"

namespace fsdp::kernels::cuda {

int64_t cudnn_workspace_bytes(const call::ConvolutionShape& shape, DType dtype) {
  constexpr int64_t kMost = int64_t{1} << 30;
  const int64_t tensors = (shape.x_numel() + shape.y_numel()) * size_of(dtype) + 4 * shape.weight_numel() * kFloatBytes;
  return std::clamp(tensors, kLeastAllowance, kMost);
}

}  // namespace fsdp::kernels::cuda

namespace fsdp::kernels::call {

int64_t Convolution::cpu_workspace(const cpu::Context& context) const {
  return cpu::convolution_workspace_bytes(context, *this);
}

int64_t Convolution::cuda_workspace() const {
  const DType dtype = pass == Pass::kBackwardWeight ? x.dtype : weight.dtype;
  const int64_t element = size_of(dtype);
  const auto copy = [&](const void* data, int64_t numel) { return cuda::aligned(data) ? 0 : numel * element; };
  return in_blocks({shape.weight_numel() * element,
                    copy(pass == Pass::kBackwardInput ? result.data : x.data, shape.x_numel()),
                    copy(pass == Pass::kForward ? result.data : y.data, shape.y_numel()),
                    cuda::cudnn_workspace_bytes(shape, dtype)});
}

}  // namespace fsdp::kernels::call
