// The scratch memory of the GPU's kernels, known before they run and without CUDA. The back end sets this much aside
// for each call, and so does a dry run. Every test of a kernel checks that it takes no more.
//
// Only a GPU can say what cuBLASLt and cuDNN want, so they get allowances. cuBLASLt keeps to its own. Where cuDNN has
// no algorithm that does, or cuBLASLt none for an unstaged product, the pool grows past the plan.
#pragma once

#include "kernels/calls.h"
#include "runtime/arithmetic.h"

namespace fsdp::kernels::cuda {

inline constexpr int kLanes = 32;     // In a warp.
inline constexpr int kThreads = 256;  // In a block, at most.
inline constexpr int kAccessBytes = 16;

inline int width_of(DType dtype) { return kAccessBytes / static_cast<int>(size_of(dtype)); }
inline int64_t packs_in(int64_t numel, DType dtype = DType::kFloat32) { return ceil_div(numel, width_of(dtype)); }
inline bool aligned(const void* data) { return reinterpret_cast<uintptr_t>(data) % kAccessBytes == 0; }

/// Rows that a thread of columns.cuh reads before it uses any.
inline constexpr int kRowsInFlight = 4;
/// Rows of a product that are staged at once: enough to fill a GPU, and a small part of a batch's logits.
inline constexpr int64_t kStagedRows = 4096;
/// Tiled attention takes this many tokens at once, and pads lengths and head sizes to a multiple of the second.
inline constexpr int64_t kTileTokens = 128;
inline constexpr int64_t kHeadPadding = 8;
/// Fused attention pads lengths to a multiple of this. Few shapes mean few graphs to build, and cuDNN's backward pass
/// on Hopper can give NaN at lengths of 64 modulo 128.
inline constexpr int64_t kFusedLengthUnit = 128;
/// For an embedding's gradient, sorted tokens are cut into spans, so that many threads share the sum for a frequent id.
inline constexpr int64_t kSpan = 64;

/// How the blocks of columns.cuh cover a matrix.
struct ColumnBlocks {
  ColumnBlocks(int64_t rows, int64_t columns, DType dtype, int64_t matrices = 1);

  int64_t threads_across, across, bands;
};

/// Whether a product is copied into an aligned form without asking cuBLASLt first.
bool staged(const call::Matmul& c);

/// The scores whose gradients cuDNN's deterministic backward pass may keep at once. One group's must always fit.
int64_t deterministic_scores(const call::AttentionShape& shape);

/// The allowances: for a result of `numel` elements, and for a convolution.
int64_t blas_workspace_bytes(int64_t numel);
int64_t cudnn_workspace_bytes(const call::ConvolutionShape& shape, DType dtype);

int64_t workspace_bytes(const call::Any& call);

}  // namespace fsdp::kernels::cuda
