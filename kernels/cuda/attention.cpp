// Chooses between fused and tiled attention. Both keep the same log_sum_exp, so each pass chooses for itself.
#include <algorithm>

#include "kernels/cuda/fused_attention.h"
#include "kernels/cuda/run.h"
#include "kernels/cuda/workspace.h"

namespace fsdp::kernels::cuda {
namespace {

using Pass = FusedAttention::Pass;
using Problem = FusedAttention::Problem;
using Slot = FusedAttention::Slot;
using enum FusedAttention::Slot;

/// Each new shape costs a compilation, which generation, with its every length, would not repay.
constexpr int64_t kFusedLengthUnit = 64;

/// The largest divisor of `count` that is at most `limit`, or 0.
int64_t largest_divisor(int64_t count, int64_t limit) {
  int64_t divisor = std::min(count, limit);
  while (divisor > 0 && count % divisor != 0) --divisor;
  return divisor;
}

/// Equal pieces with at most `max_scores` each: whole samples if one fits, or else some groups of one. May be empty.
Problem piece_of(Problem whole, int64_t max_scores) {
  const int64_t max_heads = max_scores / (whole.length * whole.length);
  whole.batch = std::max<int64_t>(largest_divisor(whole.batch, max_heads / whole.heads), 1);
  whole.heads = largest_divisor(whole.heads / whole.group_size, max_heads / whole.group_size) * whole.group_size;
  return whole;
}

/// Fills three slots, from `first` on, with the parts of a packed qkv.
void unpack(FusedAttention::Addresses& tensors, int first, const void* qkv, const Problem& p) {
  auto* part = static_cast<std::byte*>(const_cast<void*>(qkv));
  for (int slot = first; slot < first + 3; ++slot) {
    tensors[slot] = part;
    part += p.extents(static_cast<Slot>(slot))[1] * p.head_size * size_of(p.dtype);
  }
}

FusedAttention::Addresses addresses_from(FusedAttention::Addresses tensors, const Problem& whole, int64_t sample,
                                         int64_t head) {
  for (int slot = 0; slot < FusedAttention::kSlots; ++slot) {
    if (tensors[slot] == nullptr) continue;
    const auto strides = whole.strides(static_cast<Slot>(slot));
    const int64_t offset = sample * strides[0] + head / whole.sharers(static_cast<Slot>(slot)) * strides[1];
    const int64_t element_bytes = size_of(slot == kLogSumExp ? DType::kFloat32 : whole.dtype);
    tensors[slot] = static_cast<std::byte*>(tensors[slot]) + offset * element_bytes;
  }
  return tensors;
}

/// False, with nothing enqueued, if the fused kernels cannot do it.
bool try_fused(const Queue& queue, const Problem& whole, const FusedAttention::Addresses& tensors) {
  FusedAttention* fused = queue.fused_attention;
  if (fused == nullptr || whole.dtype == DType::kFloat32 || whole.length % kFusedLengthUnit != 0 ||
      whole.head_size * size_of(whole.dtype) % kAccessBytes != 0 || !std::ranges::all_of(tensors, aligned)) {
    return false;
  }
  // The scores' gradients must fit in what is set aside for the tiled kernels, which is 12 bytes for each of a tile's.
  const int64_t tile_scores = whole.batch * whole.heads * whole.length * std::min(kTileTokens, whole.length);
  const int64_t max_scores = std::max(6 * tile_scores, whole.group_size * whole.length * whole.length);
  const Problem piece =
      whole.pass == Pass::kForward ? whole : piece_of(whole, std::min(max_scores, fused->max_backward_scores()));
  const std::optional<int64_t> workspace_bytes = piece.heads > 0 ? fused->prepare(piece) : std::nullopt;
  if (!workspace_bytes) return false;
  const Block workspace = queue.scratch(*workspace_bytes);
  for (int64_t sample = 0; sample < whole.batch; sample += piece.batch) {
    for (int64_t head = 0; head < whole.heads; head += piece.heads) {
      fused->run(piece, addresses_from(tensors, whole, sample, head), workspace.data(), queue);
    }
  }
  return true;
}

Problem problem_of(Pass pass, DType dtype, const call::AttentionShape& shape) {
  return {pass, dtype, shape.batch, shape.heads, shape.length, shape.head_size, shape.group_size, shape.heads};
}

}  // namespace

// Dropout stays with the tiled kernels: cuDNN would draw a mask of its own, which depends on how a batch is split.

void run(const Queue& queue, const call::Attention& c) {
  const Problem problem = problem_of(Pass::kForward, c.qkv.dtype, c.shape);
  FusedAttention::Addresses tensors{};
  unpack(tensors, kQ, c.qkv.data, problem);
  tensors[kY] = c.y.data;
  tensors[kLogSumExp] = c.log_sum_exp;
  if (c.mask.probability > 0 || !try_fused(queue, problem, tensors)) run_tiled(queue, c);
}

void run(const Queue& queue, const call::AttentionBackward& c) {
  const Problem problem = problem_of(Pass::kBackward, c.qkv.dtype, c.shape);
  FusedAttention::Addresses tensors{};
  unpack(tensors, kQ, c.qkv.data, problem);
  unpack(tensors, kDq, c.dqkv.data, problem);
  tensors[kY] = const_cast<void*>(c.y.data);
  tensors[kLogSumExp] = const_cast<float*>(c.log_sum_exp);
  tensors[kDy] = const_cast<void*>(c.dy.data);
  if (c.mask.probability > 0 || !try_fused(queue, problem, tensors)) run_tiled(queue, c);
}

}  // namespace fsdp::kernels::cuda
