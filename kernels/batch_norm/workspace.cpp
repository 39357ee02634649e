#include "kernels/batch_norm/workspace.h"

#include "kernels/batch_norm/moments.h"
#include "kernels/cuda/workspace.h"

namespace fsdp::kernels::call {
namespace {

int64_t row_blocks_bytes(int64_t rows, int64_t channels) {
  return ceil_div(rows, cpu::kChannelRows) * 2 * channels * kFloatBytes;
}

}  // namespace

int64_t ChannelMoments::cpu_workspace(const cpu::Context& /*context*/) const {
  return in_blocks({row_blocks_bytes(rows, channels), channels * int64_t{sizeof(math::Moments)}});
}

int64_t ChannelMoments::cuda_workspace() const {
  return cuda::ColumnBlocks(rows, channels, x.dtype).bands * (2 * channels + 1) * kFloatBytes;
}

int64_t BatchNormSums::cpu_workspace(const cpu::Context& /*context*/) const { return row_blocks_bytes(rows, channels); }

int64_t BatchNormSums::cuda_workspace() const { return 2 * cuda::column_sums_bytes(rows, channels, x.dtype); }

}  // namespace fsdp::kernels::call
