// The sizes that decide attention's workspace, which its kernels use too.
#pragma once

#include "kernels/attention/calls.h"
#include "kernels/cpu/workspace.h"

namespace fsdp::kernels::cpu {

inline constexpr int64_t kAttentionBlock = 64;  // Queries, and keys, that attention takes at once.

/// What a thread holds for one head of attention: matrices of the length by the head's size, and blocks of scores.
struct HeadScratch {
  int matrices, scores;
};
inline constexpr HeadScratch kAttentionScratch{5, 1};
/// Heads that share keys keep the gradients of keys and values elsewhere.
inline HeadScratch attention_backward_scratch(const call::AttentionShape& shape) {
  return {shape.group_size == 1 ? 10 : 8, 2};
}

/// What one head of attention costs, for Context::workers.
inline int64_t head_cost(const call::AttentionShape& shape) { return shape.length * (shape.length + shape.head_size); }

/// An odd number of cache lines, so that a column of attention's scores lies in every set of the cache.
inline int64_t scores_stride(const call::AttentionShape& shape) {
  return round_up(shape.length, kCacheLineFloats) | kCacheLineFloats;
}

}  // namespace fsdp::kernels::cpu

namespace fsdp::kernels::cuda {

/// Tiled attention takes this many tokens at once, and pads lengths and head sizes to a multiple of the second.
inline constexpr int64_t kTileTokens = 128;
inline constexpr int64_t kHeadPadding = 8;
/// Fused attention pads lengths to a multiple of this. Few shapes mean few graphs to build, and cuDNN's backward pass
/// on Hopper can give NaN at lengths of 64 modulo 128.
inline constexpr int64_t kFusedLengthUnit = 128;

/// The scores whose gradients cuDNN's deterministic backward pass may keep at once. One group's must always fit.
int64_t deterministic_scores(const call::AttentionShape& shape);

}  // namespace fsdp::kernels::cuda
