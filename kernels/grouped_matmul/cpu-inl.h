// One thread multiplies a whole tile, and takes the next when it is done. So uneven groups keep all threads busy, and
// the result does not depend on how many there are.
#include "kernels/grouped_matmul/workspace.h"

HWY_BEFORE_NAMESPACE();
namespace fsdp::kernels::cpu::HWY_NAMESPACE {
namespace {

/// With so few rows, as in decoding, reading the weights is all the cost. So they are neither packed nor widened.
inline constexpr int64_t kFewRows = 6;

/// A row meets four rows of weights at once, so that their loads and sums overlap. Inlining makes `dtype` a constant.
HWY_INLINE void multiply_few_rows_of(DType dtype, const call::GroupedMatmul& call,
                                     const call::GroupedMatmul::Tile& tile) {
  for (int64_t column = 0; column < tile.n; column += 4) {
    // Past the tile's edge, its last column is computed again and dropped.
    const auto weights = [&](int64_t i) {
      return In{call.b.data, dtype} + (tile.b + std::min(column + i, tile.n - 1) * tile.k);
    };
    const In w0 = weights(0), w1 = weights(1), w2 = weights(2), w3 = weights(3);
    for (int64_t row = 0; row < tile.m; ++row) {
      const In x = In{call.a.data, dtype} + (tile.a + row * tile.k);
      Floats s0 = 0.0F, s1 = 0.0F, s2 = 0.0F, s3 = 0.0F;
      for_vectors(
          0, tile.k, [&](auto at) __attribute__((always_inline)) {
            const Floats value = load(x, at);
            s0 = fma(value, load(w0, at), s0);
            s1 = fma(value, load(w1, at), s1);
            s2 = fma(value, load(w2, at), s2);
            s3 = fma(value, load(w3, at), s3);
          });
      const std::array sums{sum_of_lanes(s0), sum_of_lanes(s1), sum_of_lanes(s2), sum_of_lanes(s3)};
      scale_span(call.c + (tile.c + row * call.outputs + column), {sums.data()}, std::min<int64_t>(tile.n - column, 4),
                 1);
    }
  }
}

inline void multiply_few_rows(const call::GroupedMatmul& call, const call::GroupedMatmul::Tile& tile) {
  if (call.a.dtype == DType::kBFloat16) return multiply_few_rows_of(DType::kBFloat16, call, tile);
  multiply_few_rows_of(call.a.dtype, call, tile);
}

inline void clear_rows(Strided<Out> c, int64_t rows, int64_t columns) {
  if (c.data.add) return;
  for (int64_t row = 0; row < rows; ++row) {
    std::memset((c.data + row * c.stride).data, 0, columns * size_of(c.data.dtype));
  }
}

/// `alone` has one thread, whose workspace is `scratch`.
inline void multiply_group_tile(const Context& alone, const call::GroupedMatmul& call, const GroupedPlan& plan,
                                int64_t index, float* scratch) {
  using enum call::GroupedMatmul::Pass;
  const call::GroupedMatmul::Tile tile = call.tile(index, GroupedPlan::kSide);
  if (tile.m <= 0) return;
  const Strided<Out> c{call.c + tile.c, call.c_stride()};
  if (tile.k == 0) return clear_rows(c, tile.m, tile.n);
  if (call.pass == kForward && tile.m <= kFewRows) return multiply_few_rows(call, tile);

  const Matrix a{(call.a + tile.a).data, call.a_stride(), call.pass == kWeight};
  const Matrix b{(call.b + tile.b).data, call.b_stride(), call.pass == kForward};
  if (!plan.staged) {
    return multiply({static_cast<float*>(c.data.data), c.stride, a, b, tile.m, tile.n, tile.k, c.data.add}, 1);
  }
  float* sums = scratch + plan.a_floats + plan.b_floats;
  multiply_staged(alone, {sums, tile.n, a, b, tile.m, tile.n, tile.k}, call.a.dtype, scratch, scratch + plan.a_floats);
  copy_rows(alone, c, {{sums}, tile.n}, tile.m, tile.n);
}

inline void run(const Context& context, const call::GroupedMatmul& call) {
  const GroupedPlan plan(call);
  const Scratch<float> scratch(context.device, context.workers(plan.tiles, plan.cost) * plan.floats_per_thread());
  const Context alone{context.device, 1};
  std::atomic<int64_t> next = 0;
  parallel_matmuls(context, plan.tiles, plan.cost, [&](Share share) {
    float* own = scratch.data() + share.worker * plan.floats_per_thread();
    for (int64_t index = next++; index < plan.tiles; index = next++) multiply_group_tile(alone, call, plan, index, own);
  });
}

}  // namespace
}  // namespace fsdp::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
