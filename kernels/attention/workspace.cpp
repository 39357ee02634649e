#include "kernels/attention/workspace.h"

#include <algorithm>

#include "kernels/cpu/context.h"
#include "kernels/cuda/workspace.h"

namespace fsdp::kernels::cpu {
namespace {

int64_t head_matrix_bytes(const call::AttentionShape& shape) {
  return round_up(shape.length * shape.head_size, kMostLanes) * kFloatBytes;
}

int64_t heads_bytes(const Context& context, const call::AttentionShape& shape, HeadScratch each) {
  const int64_t block = kAttentionBlock * scores_stride(shape) * kFloatBytes;
  return context.workers(shape.batch * shape.heads, head_cost(shape)) *
         (each.matrices * head_matrix_bytes(shape) + each.scores * block);
}

}  // namespace
}  // namespace fsdp::kernels::cpu

namespace fsdp::kernels::cuda {
namespace {

int64_t tiled_attention_bytes(const call::AttentionShape& shape, DType dtype, bool backward) {
  const int64_t length = round_up(shape.length, kHeadPadding);
  const int64_t size = round_up(shape.head_size, kHeadPadding);
  const int64_t queries = shape.batch * shape.heads * length * size;
  const int64_t keys = queries / shape.group_size;
  const int64_t tile = queries / size * std::min(kTileTokens, length);
  const int64_t element = size_of(dtype);
  const int64_t scores = in_blocks({tile * kFloatBytes, dtype == DType::kFloat32 ? 0 : tile * element});
  const int64_t forward = in_blocks({queries * element, keys * element, keys * element, queries * kFloatBytes, scores,
                                     blas_workspace_bytes(std::max(tile, queries))});
  return backward ? in_blocks({forward, queries * element, keys * kFloatBytes, keys * kFloatBytes, scores}) : forward;
}

/// The scores of a batch that a deterministic backward pass has an allowance for, at 2 bytes each.
int64_t allowed_scores(const call::AttentionShape& shape) {
  return shape.batch * shape.heads * round_up(shape.length, kFusedLengthUnit) * 4 * kFusedLengthUnit;
}

/// The padded copies count at every length, so that a plan for the longest batch holds for shorter ones.
int64_t fused_attention_bytes(const call::AttentionShape& shape, DType dtype, bool backward) {
  const int64_t tokens = shape.batch * round_up(shape.length, kFusedLengthUnit);
  const int64_t queries = tokens * shape.heads * shape.head_size;
  const int64_t statistics = tokens * shape.heads * kFloatBytes;
  const int64_t copies = in_blocks({tokens * shape.packed_width() * size_of(dtype), queries * size_of(dtype)});
  if (!backward) return in_blocks({copies, statistics, kLeastAllowance});
  // cuDNN sums the gradients of queries in fp32, and keeps those of keys and values for each query head.
  const int64_t sums = in_blocks({3 * queries * kFloatBytes, statistics, allowed_scores(shape) * size_of(dtype)});
  return in_blocks({copies, copies, statistics, sums, kLeastAllowance});
}

/// Only cuDNN can say whether it will take a call, so there is room for either way.
int64_t attention_bytes(const call::AttentionShape& shape, DType dtype, bool backward) {
  const int64_t tiled = tiled_attention_bytes(shape, dtype, backward);
  return dtype == DType::kFloat32 ? tiled : std::max(tiled, fused_attention_bytes(shape, dtype, backward));
}

}  // namespace

int64_t deterministic_scores(const call::AttentionShape& shape) {
  const int64_t length = round_up(shape.length, kFusedLengthUnit);
  return std::max(allowed_scores(shape), shape.group_size * length * length);
}

}  // namespace fsdp::kernels::cuda

namespace fsdp::kernels::call {

int64_t Attention::cpu_workspace(const cpu::Context& context) const {
  return cpu::heads_bytes(context, shape, cpu::kAttentionScratch);
}

int64_t Attention::cuda_workspace() const { return cuda::attention_bytes(shape, qkv.dtype, false); }

int64_t AttentionBackward::cpu_workspace(const cpu::Context& context) const {
  const int64_t own = cpu::heads_bytes(context, shape, cpu::attention_backward_scratch(shape));
  if (shape.group_size == 1) return own;
  return in_blocks({own, shape.batch * shape.heads * 2 * cpu::head_matrix_bytes(shape)});
}

int64_t AttentionBackward::cuda_workspace() const { return cuda::attention_bytes(shape, qkv.dtype, true); }

}  // namespace fsdp::kernels::call
