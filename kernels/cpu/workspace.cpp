#include "kernels/cpu/workspace.h"

#include "kernels/cpu/convolution.h"
#include "kernels/math/moments.h"
#include "kernels/workspace_sum.h"

namespace fsdp::kernels::cpu {
namespace {

constexpr int64_t kFloat = sizeof(float);
constexpr int64_t kMostLanes = 16;

struct Needs {
  template <class Call>
  int64_t operator()(const Call& /*call*/) const {
    return 0;
  }

  int64_t operator()(const call::SumRows& c) const { return column_sums(c.rows, c.columns); }
  int64_t operator()(const call::ActivateBackward& c) const {
    return c.dbias.data != nullptr ? column_sums(c.rows, c.columns) : 0;
  }
  int64_t operator()(const call::LayerNormBackward& c) const { return column_sums(c.rows, 2 * c.columns); }
  int64_t operator()(const call::RmsNormBackward& c) const { return column_sums(c.rows, c.columns); }
  int64_t operator()(const call::EmbeddingBackward& c) const { return c.count * 2 * int64_t{sizeof(int64_t)}; }
  int64_t operator()(const call::BatchNormSums& c) const { return row_blocks(c.rows, c.channels); }
  int64_t operator()(const call::ChannelMoments& c) const {
    return in_blocks({row_blocks(c.rows, c.channels), c.channels * int64_t{sizeof(math::Moments)}});
  }

  int64_t operator()(const call::Matmul& c) const {
    if (c.a.dtype == DType::kFloat32) return spreads_b(c) ? kSpreadRows * spread_stride(kSpreadColumns) * kFloat : 0;
    const int64_t sums = std::min(c.m, kHalfTile) * std::min(c.n, kHalfTile);
    return in_blocks({widened_floats(c.m, c.k) * kFloat, widened_floats(c.k, c.n) * kFloat, sums * kFloat});
  }

  int64_t operator()(const call::Attention& c) const { return heads(c.shape, kAttentionScratch); }
  int64_t operator()(const call::AttentionBackward& c) const {
    const int64_t own = heads(c.shape, attention_backward_scratch(c.shape));
    if (c.shape.group_size == 1) return own;
    return in_blocks({own, c.shape.batch * c.shape.heads * 2 * matrix(c.shape)});
  }

  int64_t operator()(const call::Convolution& c) const { return convolution_workspace_bytes(context, c); }

  static int64_t column_sums(int64_t rows, int64_t width) {
    return ceil_div(rows, kSumRows) * round_up(width, kMostLanes) * kFloat;
  }
  static int64_t row_blocks(int64_t rows, int64_t channels) {
    return ceil_div(rows, kChannelRows) * 2 * channels * kFloat;
  }
  static int64_t matrix(const call::AttentionShape& shape) {
    return round_up(shape.length * shape.head_size, kMostLanes) * kFloat;
  }
  int64_t heads(const call::AttentionShape& shape, HeadScratch each) const {
    const int64_t block = kAttentionBlock * scores_stride(shape) * kFloat;
    return context.workers(shape.batch * shape.heads, head_cost(shape)) *
           (each.matrices * matrix(shape) + each.scores * block);
  }

  const Context& context;
};

}  // namespace

int64_t workspace_bytes(const Context& context, const call::Any& call) {
  return std::visit(Needs{context}, call.arguments);
}

}  // namespace fsdp::kernels::cpu
