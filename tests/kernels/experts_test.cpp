// The kernels of a mixture of experts, against their definitions in fp64.
#include <algorithm>
#include <numeric>

#include "kernels/cpu/backend.h"
#include "kernels/grouped_matmul/grouped_matmul.h"
#include "kernels/routing/routing.h"
#include "tests/kernels/workbench.h"
#include "tests/kernels/workspace_watch.h"

namespace fsdp::test {
namespace {

using namespace kernels;

/// Returns each choice's place after a stable sort.
std::vector<int32_t> sorted_positions(const std::vector<int32_t>& choices) {
  std::vector<int32_t> order(choices.size()), positions(choices.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int32_t i) { return choices[i]; });
  for (int32_t row = 0; row < std::ssize(order); ++row) positions[order[row]] = row;
  return positions;
}

/// Sorts `given`, and expects what a stable sort of `meant` gives.
void check_sort(Workbench& bench, const std::vector<int32_t>& given, const std::vector<int32_t>& meant, int experts) {
  const Tensor positions = bench.ids(std::vector(given.size(), -1)), offsets = bench.ids(std::vector(experts + 1, -1));
  const Tensor counts = bench.blank({experts});
  sort_choices(bench.backend(), positions, offsets, counts, bench.ids(given));
  std::vector<int32_t> starts{0};
  for (int expert = 0; expert < experts; ++expert) {
    starts.push_back(starts.back() + static_cast<int32_t>(std::ranges::count(meant, expert)));
  }
  EXPECT_EQ(to_host<int32_t>(bench.backend().device(), positions), sorted_positions(meant));
  EXPECT_EQ(to_host<int32_t>(bench.backend().device(), offsets), starts);
  EXPECT_TRUE(bench.equals(counts, tabulate(experts, [&](int64_t e) { return starts[e + 1] - starts[e]; })));
}

TEST_F(Fp32Kernel, ChoicesAreSortedByExpertAndKeepTheirOrder) {
  for (const auto& [count, experts] : {std::pair{0, 3}, {1, 1}, {8, 128}, {33, 5}, {257, 7}, {1500, 12}}) {
    const std::vector<int32_t> choices = random_ids(count, experts, count), all_alike(count, experts / 2);
    check_sort(*this, choices, choices, experts);
    check_sort(*this, all_alike, all_alike, experts);
  }
}

TEST_F(Fp32Kernel, AChoiceThatNamesNoExpertCountsAsTheLast) {
  check_sort(*this, {-1, 0, 3, 2, INT32_MAX, 1, INT32_MIN}, {2, 0, 2, 2, 2, 1, 2}, 3);
}

void check_moving_rows(Workbench& bench, int64_t tokens, int64_t per_token, int64_t width, Write write) {
  const int64_t count = tokens * per_token;
  const std::vector<int32_t> places = sorted_positions(random_ids(count, 5, count));
  const Tensor positions = bench.ids(places).reshape({tokens, per_token});
  const Tensor x = bench.random({tokens, width}), rows = bench.random({count, width});
  const Tensor weights = bench.random({tokens, per_token}, kFp32);
  const Values xs = bench.read(x), rs = bench.read(rows);
  for (const bool weighted : {false, true}) {
    const Values ws = weighted ? bench.read(weights) : Values(count, 1);
    Values spread(rs.size()), sums(xs.size()), dots(count);
    for (int64_t choice = 0; choice < count; ++choice) {
      for (int64_t i = 0; i < width; ++i) {
        const int64_t in_x = choice / per_token * width + i, in_rows = places[choice] * width + i;
        spread[in_rows] = ws[choice] * xs[in_x];
        sums[in_x] += ws[choice] * rs[in_rows];
        dots[choice] += xs[in_x] * rs[in_rows];
      }
    }
    const auto to_rows = bench.result(rows.shape(), bench.dtype(), write);
    const auto to_tokens = bench.result(x.shape(), weighted ? bench.dtype() : kFp32, write);
    const auto to_weights = bench.result(weights.shape(), kFp32, write);
    dispatch_rows(bench.backend(), to_rows, x, positions, weighted ? weights : Tensor());
    combine_rows(bench.backend(), to_tokens, rows, positions, weighted ? weights : Tensor());
    combine_rows_backward_weights(bench.backend(), to_weights, x, rows, positions);
    EXPECT_TRUE(bench.holds(to_rows, spread, 16 * roundoff(kFp32)));
    EXPECT_TRUE(bench.holds(to_tokens, sums, 16 * roundoff(kFp32) * static_cast<double>(per_token)));
    EXPECT_TRUE(bench.holds(to_weights, dots, 4 * roundoff(kFp32) * static_cast<double>(width + 1)));
  }
}

TEST_P(Kernel, DispatchAndCombineMoveEachTokenToItsRowsAndBack) {
  for (const auto& [tokens, per_token, width] :
       {std::tuple{0, 2, 8}, {1, 8, 64}, {3, 2, 0}, {7, 1, 1}, {19, 3, 37}, {2, 2, 600}}) {
    SCOPED_TRACE(testing::Message() << tokens << " tokens of width " << width);
    for (const Write write : kWrites) check_moving_rows(*this, tokens, per_token, width, write);
  }
}

/// A grouped linear layer's tensors. The weights of groups without rows are NaN, so that using one spoils a result.
struct GroupedCase {
  GroupedCase(Workbench& bench, const std::vector<int32_t>& sizes, int64_t inputs, int64_t outputs) {
    std::vector<int32_t> starts{0};
    std::partial_sum(sizes.begin(), sizes.end(), std::back_inserter(starts));
    const Shape stacked{std::ssize(sizes), outputs, inputs};
    Values values = bench.read(bench.random(stacked));
    for (size_t i = 0; i < values.size(); ++i) values[i] = sizes[i / (outputs * inputs)] > 0 ? values[i] : kNaN;
    offsets = bench.ids(starts);
    weights = bench.tensor(values, stacked, bench.dtype());
    x = bench.random({starts.back(), inputs});
    dy = bench.random({starts.back(), outputs});

    const Values xs = bench.read(x), dys = bench.read(dy);
    y.resize(dys.size());
    dx.resize(xs.size());
    dweights.resize(values.size());
    for (int64_t row = 0, group = 0; row < starts.back(); ++row) {
      while (row >= starts[group + 1]) ++group;
      for (int64_t out = 0; out < outputs; ++out) {
        for (int64_t in = 0, at = (group * outputs + out) * inputs; in < inputs; ++in, ++at) {
          y[row * outputs + out] += xs[row * inputs + in] * values[at];
          dx[row * inputs + in] += dys[row * outputs + out] * values[at];
          dweights[at] += dys[row * outputs + out] * xs[row * inputs + in];
        }
      }
    }
  }

  /// Returns the three results, end to end.
  Values check(Workbench& bench, DType result, Write write) const {
    const auto to_y = bench.result(dy.shape(), result, write), to_dx = bench.result(x.shape(), result, write);
    const auto to_dweights = bench.result(weights.shape(), result, write);
    grouped_matmul(bench.backend(), to_y, x, weights, offsets);
    grouped_matmul_backward_input(bench.backend(), to_dx, dy, weights, offsets);
    grouped_matmul_backward_weights(bench.backend(), to_dweights, dy, x, offsets);
    const auto slack = [](int64_t terms) { return 4 * roundoff(kFp32) * static_cast<double>(terms + 4); };
    EXPECT_TRUE(bench.holds(to_y, y, slack(x.shape()[1]))) << "forward";
    EXPECT_TRUE(bench.holds(to_dx, dx, slack(dy.shape()[1]))) << "the input's gradient";
    EXPECT_TRUE(bench.holds(to_dweights, dweights, slack(x.shape()[0]))) << "the weights' gradient";
    Values all;
    for (const Tensor& each : {to_y.tensor, to_dx.tensor, to_dweights.tensor}) {
      std::ranges::copy(bench.read(each), std::back_inserter(all));
    }
    return all;
  }

  Tensor offsets, weights, x, dy;
  Values y, dx, dweights;
};

using GroupedSizes = std::tuple<std::vector<int32_t>, int64_t, int64_t>;

void check_grouped(Workbench& bench, const std::vector<GroupedSizes>& cases) {
  for (const auto& [sizes, inputs, outputs] : cases) {
    SCOPED_TRACE(testing::PrintToString(std::tuple(sizes, inputs, outputs)));
    const GroupedCase c(bench, sizes, inputs, outputs);
    c.check(bench, bench.dtype(), Write::kOverwrite);
    c.check(bench, sizes.size() % 2 == 0 ? kFp32 : bench.dtype(), Write::kAdd);
  }
}

TEST_P(Kernel, GroupedMatmulsTakeIdleGroupsOneBusyGroupAndNoRows) {
  check_grouped(*this, {{{0, 5, 0, 0, 9, 1, 0}, 13, 7},
                        {{0, 0, 21, 0}, 16, 24},
                        {{1, 0, 0, 2, 0, 1}, 300, 5},  // There are fewer rows than groups, as in decoding.
                        {{6}, 1, 1},
                        {{0, 0}, 8, 8},
                        {{2, 3}, 0, 4},
                        {{2, 3}, 4, 0}});
}

/// A GPU's tiles have a side of 128 and take up to 32 terms at once. The CPU's have 512 and take 1024.
TEST_P(Kernel, GroupedMatmulsCrossTheEdgesOfTheirTiles) {
  check_grouped(*this, {{{127, 2, 0, 128, 65}, 40, 8}, {{70, 4}, 136, 133}, {{3, 1030}, 3, 2}});
  check_grouped(*this, {{{7, 2}, 1030, 3}, {{7, 2}, 3, 1030}, {{7, 0, 2}, 512, 6}});
}

TEST(CpuGroupedMatmul, GivesTheSameBitsOnAnyNumberOfThreads) {
  for (const DType dtype : {kFp32, DType::kBFloat16}) {
    const auto on = [dtype](int threads) {
      Workbench bench(watch_workspace(make_cpu_backend(threads), threads), {dtype});
      return GroupedCase(bench, {150, 0, 2, 40}, 520, 24).check(bench, kFp32, Write::kOverwrite);
    };
    EXPECT_TRUE(on(1) == on(3));
  }
}

TEST_F(Fp32Kernel, TheKernelsOfExpertsRefuseShapesThatDoNotFit) {
  const Tensor x = random({4, 3}), y = blank({4, 5}), weights = random({2, 5, 3}), offsets = ids({0, 1, 4});
  const Tensor positions = ids({0, 1, 2, 3}).reshape({2, 2});
  EXPECT_TRUE(fails_with([&] { grouped_matmul(backend(), y, y, weights, offsets); }, {"[groups, outputs, inputs]"}));
  EXPECT_TRUE(fails_with([&] { grouped_matmul(backend(), x, x, weights, offsets); }, {"a column for each output"}));
  EXPECT_TRUE(fails_with([&] { grouped_matmul(backend(), y, x, weights, ids({0, 4})); }, {"offsets", "3 element"}));
  EXPECT_TRUE(fails_with([&] { dispatch_rows(backend(), x, x, positions); }, {"dispatch_rows", "as many rows"}));
  EXPECT_TRUE(fails_with([&] { combine_rows(backend(), blank({2, 5}), x, positions); }, {"as many columns"}));
  EXPECT_TRUE(fails_with([&] { combine_rows(backend(), blank({2, 3}), x.slice(0, 3), positions); }, {"3 element"}));
}

}  // namespace
}  // namespace fsdp::test
