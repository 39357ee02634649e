// The scratch memory of the CPU's kernels, known before they run. The back end sets this much aside for each call, and
// so does a dry run. Every test of a kernel checks that it takes no more.
#pragma once

#include "kernels/calls.h"
#include "kernels/cpu/context.h"

namespace fsdp::kernels::cpu {

inline constexpr int64_t kQueryBlock = 64;   // Queries that attention takes at once.
inline constexpr int64_t kHalfTile = 1024;   // The side of the tiles in which half types are multiplied.
inline constexpr int64_t kSumRows = 32;      // In a block of ColumnSums.
inline constexpr int64_t kChannelRows = 64;  // In a block of batch norm's sums.

/// What one head of attention costs, for Context::workers.
inline int64_t head_cost(const call::AttentionShape& shape) { return shape.length * (shape.length + shape.head_size); }

int64_t workspace_bytes(const Context& context, const call::Any& call);

}  // namespace fsdp::kernels::cpu
