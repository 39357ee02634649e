// The scratch memory of the CPU's kernels, known before they run. The back end sets this much aside for each call, and
// so does a dry run. Every test of a kernel checks that it takes no more.
#pragma once

#include "kernels/calls.h"
#include "kernels/cpu/context.h"

namespace fsdp::kernels::cpu {

inline constexpr int64_t kAttentionBlock = 64;  // Queries, and keys, that attention takes at once.
inline constexpr int64_t kHalfTile = 1024;      // The side of the tiles in which half types are multiplied.
inline constexpr int64_t kSumRows = 32;         // In a block of ColumnSums.
inline constexpr int64_t kChannelRows = 64;     // In a block of batch norm's sums.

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

/// Rows that lie a multiple of 2 KiB apart compete for a few sets of the cache. One more cache line spreads them out.
inline constexpr int64_t kCrowdedStride = 512;
inline constexpr int64_t kCacheLineFloats = 16;

inline int64_t spread_stride(int64_t columns) {
  const int64_t stride = round_up(columns, kCacheLineFloats);
  return stride % kCrowdedStride == 0 ? stride + kCacheLineFloats : stride;
}

/// An odd number of cache lines, so that a column of attention's scores lies in every set of the cache.
inline int64_t scores_stride(const call::AttentionShape& shape) {
  return round_up(shape.length, kCacheLineFloats) | kCacheLineFloats;
}

/// Room for a tile of a half-precision factor in fp32, whichever way it lies.
inline int64_t widened_floats(int64_t rows, int64_t columns) {
  const auto most = [](int64_t extent) {
    return round_up(std::min(extent, kHalfTile), kCacheLineFloats) + kCacheLineFloats;
  };
  return most(rows) * most(columns);
}

/// With AVX2, oneDNN reads b in place if a has few rows, at half its speed if b's are crowded. Such a b is copied a
/// tile at a time, unless the rows are too few to pay for that.
inline bool spreads_b(const call::Matmul& call) {
  return !call.transpose_b && call.n % kCrowdedStride == 0 && call.m >= 64 && call.m <= 256;
}
inline constexpr int64_t kSpreadRows = 256;
inline constexpr int64_t kSpreadColumns = 1024;

int64_t workspace_bytes(const Context& context, const call::Any& call);

}  // namespace fsdp::kernels::cpu
