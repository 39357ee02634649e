// One thread multiplies a whole tile, and takes the next when it is done. So uneven groups keep all threads busy, and
// the result does not depend on how many there are.
#include "kernels/grouped_matmul/workspace.h"

HWY_BEFORE_NAMESPACE();
namespace fsdp::kernels::cpu::HWY_NAMESPACE {
namespace {

/// With so few rows, as in decoding, reading the weights is all the cost. So they are neither packed nor widened.
inline constexpr int64_t kFewRows = 3;

inline void multiply_few_rows(const call::GroupedMatmul& call, const call::GroupedMatmul::Tile& tile) {
  for (int64_t column = 0; column < tile.n; ++column) {
    const In weights = call.b + (tile.b + column * tile.k);
    for (int64_t row = 0; row < tile.m; ++row) {
      const float sum = dot_product(call.a + (tile.a + row * tile.k), weights, tile.k);
      store(call.c, Part{tile.c + row * call.outputs + column, 1}, sum);
    }
  }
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
  if (call.a.dtype == DType::kFloat32) {
    return multiply({static_cast<float*>(c.data.data), c.stride, a, b, tile.m, tile.n, tile.k, c.data.add}, 1);
  }
  float* sums = scratch + plan.a_floats + plan.b_floats;
  sum_halves(alone, {sums, tile.n, a, b, tile.m, tile.n, tile.k}, call.a.dtype, scratch, scratch + plan.a_floats);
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
