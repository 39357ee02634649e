#include "kernels/cuda/workspace.h"

#include <algorithm>
#include <bit>

#include "kernels/workspace_sum.h"

namespace fsdp::kernels::cuda {
namespace {

constexpr int64_t kFloat = sizeof(float);
constexpr int64_t kLeastAllowance = int64_t{16} << 10;

/// A row of sums for each band, unless one band writes the result itself.
int64_t column_sums(int64_t rows, int64_t columns, DType dtype, int64_t matrices = 1) {
  const int64_t bands = ColumnBlocks(rows, columns, dtype, matrices).bands;
  return bands > 1 ? in_blocks({bands * matrices * columns * kFloat}) : 0;
}

int64_t tiled_attention(const call::AttentionShape& shape, DType dtype, bool backward) {
  const int64_t length = round_up(shape.length, kHeadPadding);
  const int64_t size = round_up(shape.head_size, kHeadPadding);
  const int64_t queries = shape.batch * shape.heads * length * size;
  const int64_t keys = queries / shape.group_size;
  const int64_t tile = queries / size * std::min(kTileTokens, length);
  const int64_t element = size_of(dtype);
  const int64_t scores = in_blocks({tile * kFloat, dtype == DType::kFloat32 ? 0 : tile * element});
  const int64_t forward = in_blocks({queries * element, keys * element, keys * element, queries * kFloat, scores,
                                     blas_workspace_bytes(std::max(tile, queries))});
  return backward ? in_blocks({forward, queries * element, keys * kFloat, keys * kFloat, scores}) : forward;
}

/// The scores of a batch that a deterministic backward pass has an allowance for, at 2 bytes each.
int64_t allowed_scores(const call::AttentionShape& shape) {
  return shape.batch * shape.heads * round_up(shape.length, kFusedLengthUnit) * 4 * kFusedLengthUnit;
}

/// The padded copies count at every length, so that a plan for the longest batch holds for shorter ones.
int64_t fused_attention(const call::AttentionShape& shape, DType dtype, bool backward) {
  const int64_t tokens = shape.batch * round_up(shape.length, kFusedLengthUnit);
  const int64_t queries = tokens * shape.heads * shape.head_size;
  const int64_t statistics = tokens * shape.heads * kFloat;
  const int64_t copies = in_blocks({tokens * shape.packed_width() * size_of(dtype), queries * size_of(dtype)});
  if (!backward) return in_blocks({copies, statistics, kLeastAllowance});
  // cuDNN sums the gradients of queries in fp32, and keeps those of keys and values for each query head.
  const int64_t sums = in_blocks({3 * queries * kFloat, statistics, allowed_scores(shape) * size_of(dtype)});
  return in_blocks({copies, copies, statistics, sums, kLeastAllowance});
}

/// Only cuDNN can say whether it will take a call, so there is room for either way.
int64_t attention(const call::AttentionShape& shape, DType dtype, bool backward) {
  const int64_t tiled = tiled_attention(shape, dtype, backward);
  return dtype == DType::kFloat32 ? tiled : std::max(tiled, fused_attention(shape, dtype, backward));
}

template <class Call>
int64_t needs(const Call& /*c*/) {
  return 0;
}

int64_t needs(const call::SumRows& c) { return column_sums(c.rows, c.columns, c.x.dtype); }
int64_t needs(const call::LayerNormBackward& c) { return 2 * column_sums(c.rows, c.columns, c.x.dtype); }
int64_t needs(const call::RmsNormBackward& c) { return column_sums(c.rows, c.columns, c.x.dtype); }
int64_t needs(const call::BatchNormSums& c) { return 2 * column_sums(c.rows, c.channels, c.x.dtype); }
int64_t needs(const call::LogSumExpColumns& c) { return column_sums(c.rows, c.columns, DType::kFloat32); }
int64_t needs(const call::GateChannelsBackward& c) { return column_sums(c.pixels, c.channels, c.x.dtype, c.batch); }
int64_t needs(const call::Total& /*c*/) { return sizeof(ExactSum); }
int64_t needs(const call::Attention& c) { return attention(c.shape, c.qkv.dtype, false); }
int64_t needs(const call::AttentionBackward& c) { return attention(c.shape, c.qkv.dtype, true); }

int64_t needs(const call::ActivateBackward& c) {
  return c.dbias.data != nullptr ? column_sums(c.rows, c.columns, c.x.dtype) : 0;
}

int64_t needs(const call::Pool& c) {
  if (c.winners.data != nullptr) return 0;
  return column_sums(c.shape.down.inputs * c.shape.across.inputs, c.shape.channels, c.x.dtype, c.shape.batch);
}

int64_t needs(const call::ChannelMoments& c) {
  return ColumnBlocks(c.rows, c.channels, c.x.dtype).bands * (2 * c.channels + 1) * kFloat;
}

int64_t needs(const call::EmbeddingBackward& c) {
  const int64_t tokens = c.count * int64_t{sizeof(uint64_t)};
  return in_blocks({tokens, tokens, ceil_div(c.count, kSpan) * c.columns * kFloat});
}

int64_t needs(const call::Matmul& c) {
  if (!staged(c)) return blas_workspace_bytes(c.m * c.n);
  const int64_t unit = width_of(c.a.dtype);
  const int64_t m = round_up(std::min(c.m, kStagedRows), unit);
  const int64_t n = round_up(c.n, unit);
  const int64_t k = round_up(c.k, unit);
  const int64_t result = size_of(c.c.add || c.bias.data != nullptr ? DType::kFloat32 : c.c.dtype);
  const int64_t element = size_of(c.a.dtype);
  return in_blocks({k * n * element, m * k * element, m * n * result, blas_workspace_bytes(m * n)});
}

int64_t needs(const call::Convolution& c) {
  using Pass = call::Convolution::Pass;
  const DType dtype = c.pass == Pass::kBackwardWeight ? c.x.dtype : c.weight.dtype;
  const int64_t element = size_of(dtype);
  const int64_t x = c.shape.x_numel() * element;
  const int64_t y = c.shape.y_numel() * element;
  const auto copy = [](const void* data, int64_t bytes) { return aligned(data) ? 0 : bytes; };
  return in_blocks(
      {c.shape.weight_numel() * element, copy(c.pass == Pass::kBackwardInput ? c.result.data : c.x.data, x),
       copy(c.pass == Pass::kForward ? c.result.data : c.y.data, y), cudnn_workspace_bytes(c.shape, dtype)});
}

}  // namespace

ColumnBlocks::ColumnBlocks(int64_t rows, int64_t columns, DType dtype, int64_t matrices) {
  constexpr int64_t kWantedBlocks = 1024;  // Enough to fill a large GPU.
  constexpr int64_t kMaxBands = 256;       // Few enough for one block to sum quickly.
  constexpr int64_t kMinThreadRows = int64_t{2} * kRowsInFlight;
  const int64_t packs = packs_in(columns, dtype);
  threads_across = std::bit_ceil(static_cast<unsigned>(std::min<int64_t>(packs, kLanes)));
  across = ceil_div(packs, threads_across);
  bands = std::min({ceil_div(rows, kMinThreadRows * (kThreads / threads_across)),
                    ceil_div(kWantedBlocks, across * matrices), kMaxBands});
}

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

int64_t deterministic_scores(const call::AttentionShape& shape) {
  const int64_t length = round_up(shape.length, kFusedLengthUnit);
  return std::max(allowed_scores(shape), shape.group_size * length * length);
}

int64_t blas_workspace_bytes(int64_t numel) {
  constexpr int64_t kSplits = 32;                      // Of a long sum, each with a result of its own.
  constexpr int64_t kRecommended = int64_t{32} << 20;  // By cuBLAS's manual, for an H100.
  const auto wanted = static_cast<uint64_t>(std::clamp(kSplits * numel * kFloat, kLeastAllowance, kRecommended));
  return static_cast<int64_t>(std::bit_ceil(wanted));
}

int64_t cudnn_workspace_bytes(const call::ConvolutionShape& shape, DType dtype) {
  constexpr int64_t kMost = int64_t{1} << 30;
  const int64_t tensors = (shape.x_numel() + shape.y_numel()) * size_of(dtype) + 4 * shape.weight_numel() * kFloat;
  return std::clamp(tensors, kLeastAllowance, kMost);
}

int64_t workspace_bytes(const call::Any& call) {
  return std::visit([](const auto& arguments) { return needs(arguments); }, call.arguments);
}

}  // namespace fsdp::kernels::cuda
