#include "kernels/axis/axis.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "tests/kernels/workbench.h"
#include "tests/support/ranks.h"

namespace fsdp::test {
namespace {

TEST_P(Kernel, SumAlongMatchesFp64OverOneSegmentAndOverMany) {
  for (const Shape& shape : {Shape{3, 5, 1}, {2, 4100, 1}, {2, 3, 261}, {2, 131, 3}, {1, 4100, 2}, {2, 0, 3}}) {
    const Tensor x = random(shape);
    const Values terms = read(x);
    const Values expected = tabulate(shape[0] * shape[2], [&](int64_t line) {
      double sum = 0;
      for (int64_t i = 0; i < shape[1]; ++i)
        sum += terms[(line / shape[2] * shape[1] + i) * shape[2] + line % shape[2]];
      return sum / 3;
    });
    for (const kernels::Write write : kWrites) {
      const Result y = result(shape.with(1, 1), dtype(), write);
      kernels::sum_along(backend(), y, x, 1, 3);
      EXPECT_TRUE(holds(y, expected, 1e-6 * std::sqrt(static_cast<double>(shape[1])))) << to_string(shape);
    }
  }
}

TEST(SumAlong, GivesTheSameBitsOnAnyNumberOfThreads) {
  for (const int dim : {0, 1}) {
    std::vector<Values> sums;
    for (const int threads : {1, 3}) {
      Workbench bench(open_backend(threads), {});
      const Tensor x = bench.random(dim == 0 ? Shape{700, 100} : Shape{5, 13'000});
      const Tensor y = bench.blank(x.shape().with(dim, 1));
      kernels::sum_along(bench.backend(), y, x, dim);
      sums.push_back(bench.read(y));
    }
    EXPECT_EQ(sums[0], sums[1]);
  }
}

TEST_P(Kernel, TopKIsAStableSortWithNaNFirst) {
  for (const auto& [shape, k] : {std::pair{Shape{2, 300, 1}, 7}, {{2, 37, 3}, 37}, {{3, 70, 1}, 1}}) {
    const std::vector<int32_t> levels = random_ids(shape.numel(), 40, 1);
    const Values values = tabulate(shape.numel(), [&](int64_t i) {
      const std::array special{i % 5 == 0 ? kNaN : 1.0, -0.0, kInfinity, -kInfinity};
      return levels[i] < 4 ? special[levels[i]] : levels[i] - 20;
    });
    for (const bool largest : {true, false}) {
      const Tensor indices = ids(std::vector<int32_t>(shape.with(1, k).numel())).reshape(shape.with(1, k));
      kernels::top_k(backend(), indices, tensor(values, shape, dtype()), 1, largest);
      const std::vector<int32_t> actual = to_host<int32_t>(backend().device(), indices);
      const int64_t inner = shape[2];
      for (int64_t line = 0; line < shape[0] * inner; ++line) {
        std::vector<int32_t> order(shape[1]);
        std::iota(order.begin(), order.end(), 0);
        std::ranges::stable_sort(order, {}, [&, length = shape[1]](int32_t i) {
          const double value = values[(line / inner * length + i) * inner + line % inner];
          return std::pair(!std::isnan(value), std::isnan(value) ? 0 : largest ? -value : value);
        });
        for (int rank = 0; rank < k; ++rank)
          ASSERT_EQ(actual[(line / inner * k + rank) * inner + line % inner], order[rank]);
      }
    }
  }
}

TEST_P(Kernel, AGatherIndexOutsideItsLineNeverReachesMemory) {
  const Tensor x = tensor({1, 2, 3, 4}, {2, 2}, dtype());
  const Tensor index = ids({1, 2, -1, 0}).reshape({2, 2});
  const Tensor y = tensor({5, 6, 7, 8}, {2, 2}, dtype());
  if (backend().device().space() == Space::kHost) {
    EXPECT_TRUE(fails_with([&] { kernels::gather_elements(backend(), y, x, index, 1); }, {"is 2", "2 entries"}));
    EXPECT_TRUE(fails_with([&] { kernels::scatter_add(backend(), y, x, index, 1); }, {"is 2", "2 entries"}));
    return;
  }
  kernels::scatter_add(backend(), y, x, index, 1);
  EXPECT_TRUE(equals(y, {5, 7, 11, 8}));
  kernels::gather_elements(backend(), y, x, index, 1);
  EXPECT_TRUE(equals(y, {2, kNaN, kNaN, 3}));
}

}  // namespace
}  // namespace fsdp::test
