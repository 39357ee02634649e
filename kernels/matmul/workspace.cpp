#include "kernels/matmul/workspace.h"

#include <algorithm>

#include "kernels/cpu/context.h"
#include "kernels/cuda/workspace.h"

namespace fsdp::kernels::cuda {

bool staged(const call::Matmul& c) {
  // cuBLASLt's heuristic is documented to heed the bias's alignment, but some releases then fault.
  if (!aligned(c.bias.data)) return true;
  // The fastest tensor-core kernels need rows of whole 16-byte units, which a vocabulary of 50257 does not give. A copy
  // pays for itself once each element takes part in about this many multiplications.
  constexpr int64_t kMinExtent = 128;
  const auto whole_units = [](const auto& matrix, int64_t stride) {
    return aligned(matrix.data) && stride % width_of(matrix.dtype) == 0;
  };
  return c.a.dtype != DType::kFloat32 && std::min({c.m, c.n, c.k}) >= kMinExtent &&
         !(whole_units(c.a, c.transpose_a ? c.m : c.k) && whole_units(c.b, c.transpose_b ? c.k : c.n) &&
           whole_units(c.c, c.n));
}

}  // namespace fsdp::kernels::cuda

namespace fsdp::kernels::call {

int64_t Matmul::cpu_workspace(const cpu::Context& /*context*/) const {
  using namespace cpu;
  if (a.dtype == DType::kFloat32)
    return spreads_b(*this) ? kSpreadRows * spread_stride(kSpreadColumns) * kFloatBytes : 0;
  const int64_t sums = std::min(m, kHalfTile) * std::min(n, kHalfTile);
  return in_blocks({widened_floats(m, k) * kFloatBytes, widened_floats(k, n) * kFloatBytes, sums * kFloatBytes});
}

int64_t Matmul::cuda_workspace() const {
  if (!cuda::staged(*this)) return cuda::blas_workspace_bytes(m * n);
  const int64_t unit = cuda::width_of(a.dtype);
  const int64_t rows = round_up(std::min(m, cuda::kStagedRows), unit);
  const int64_t columns = round_up(n, unit);
  const int64_t inner = round_up(k, unit);
  const int64_t result = size_of(c.add || bias.data != nullptr ? DType::kFloat32 : c.dtype);
  const int64_t element = size_of(a.dtype);
  return in_blocks({inner * columns * element, rows * inner * element, rows * columns * result,
                    cuda::blas_workspace_bytes(rows * columns)});
}

int64_t BatchedMatmul::cpu_workspace(const cpu::Context& context) const {
  if (!cpu::is_small(first)) return first.cpu_workspace(context);
  const int64_t elements = cpu::matmul_elements(first);
  return first.a.dtype == DType::kFloat32 ? 0 : context.workers(batch, elements) * elements * kFloatBytes;
}

int64_t BatchedMatmul::cuda_workspace() const { return cuda::blas_workspace_bytes(batch * first.m * first.n); }

}  // namespace fsdp::kernels::call
