// The sizes that decide a matmul's workspace, which its kernels use too.
#pragma once

#include "kernels/cpu/workspace.h"
#include "kernels/matmul/calls.h"

namespace fsdp::kernels::cpu {

/// With AVX2, oneDNN reads b in place if a has few rows, at half its speed if b's are crowded. Such a b is copied a
/// tile at a time, unless the rows are too few to pay for that.
inline bool spreads_b(const call::Matmul& call) {
  return !call.transpose_b && call.n % kCrowdedStride == 0 && call.m >= 64 && call.m <= 256;
}
inline constexpr int64_t kSpreadRows = 256;
inline constexpr int64_t kSpreadColumns = 1024;

/// The elements of a product's three matrices.
inline int64_t matmul_elements(const call::Matmul& call) { return call.m * call.k + call.k * call.n + call.m * call.n; }
/// The threads share a batch of small products one product each, and otherwise all work on each product in turn.
inline bool is_small(const call::Matmul& call) { return matmul_elements(call) <= 1 << 18; }

}  // namespace fsdp::kernels::cpu

namespace fsdp::kernels::cuda {

/// This many rows are staged at once: enough to fill a GPU, and a small part of a batch's logits.
inline constexpr int64_t kStagedRows = 4096;

/// Returns whether a matmul is copied into an aligned form without asking cuBLASLt first.
bool staged(const call::Matmul& c);

}  // namespace fsdp::kernels::cuda
