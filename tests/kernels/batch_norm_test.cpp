#include "kernels/batch_norm/batch_norm.h"

#include <cmath>

#include "tests/kernels/sums.h"
#include "tests/kernels/workbench.h"

namespace fsdp::test {
namespace {

using kernels::moments_numel;
using kernels::statistics_numel;

constexpr float kEpsilon = 1e-5f;
constexpr double kCountBase = 1 << 24;

Values part_of(const Values& values, int64_t first, int64_t count) {
  return {values.begin() + first, values.begin() + first + count};
}

/// Returns the moments of a matrix's columns, computed in two passes.
struct Columns {
  Columns(const Values& x, int64_t channels) : count(static_cast<double>(x.size()) / static_cast<double>(channels)) {
    mean = column_sums(x, channels);
    for (double& sum : mean) sum /= count;
    squares = column_sums(tabulate(std::ssize(x), [&](int64_t i) { return std::pow(x[i] - mean[i % channels], 2); }),
                          channels);
  }

  double inverse_deviation(int64_t channel) const { return 1 / std::sqrt(squares[channel] / count + kEpsilon); }

  double count;
  Values mean, squares;
};

Values normalize(const Values& x, const Values& weight, const Values& bias) {
  const int64_t channels = std::ssize(weight);
  const Columns columns(x, channels);
  return tabulate(std::ssize(x), [&](int64_t i) {
    const int64_t c = i % channels;
    return (x[i] - columns.mean[c]) * columns.inverse_deviation(c) * weight[c] + bias[c];
  });
}

Tensor moments_of(Workbench& bench, const Tensor& x) {
  Tensor moments = bench.blank({moments_numel(x.shape().columns())}, kFp32);
  kernels::channel_moments(bench.backend(), moments, x);
  return moments;
}

Tensor statistics_of(Workbench& bench, const Tensor& x) {
  Tensor statistics = bench.blank({statistics_numel(x.shape().columns())}, kFp32);
  kernels::merge_moments(bench.backend(), statistics, {}, moments_of(bench, x), kEpsilon);
  return statistics;
}

/// A mean may be off by its own rounding and a few of `reach`, which is how far the values lie from the first row.
void check_moments(Workbench& bench, const Tensor& x, double reach = 1) {
  SCOPED_TRACE(to_string(x.shape()));
  const int64_t channels = x.shape().columns();
  const Columns expected(bench.read(x), channels);
  const Values moments = bench.read(moments_of(bench, x));
  EXPECT_TRUE(agree(part_of(moments, 0, channels), expected.mean, roundoff(kFp32), sum_tolerance(0) * reach));
  EXPECT_TRUE(agree(part_of(moments, channels, channels), expected.squares, 1e-5, 0));
  EXPECT_EQ(part_of(moments, 2 * channels, 2), (Values{0, expected.count}));
}

/// Narrow and wide, and some with more rows than one block of either back end takes.
std::vector<Shape> channel_shapes() { return {{7, 1}, {2, 3, 5, 3}, {65, 16}, {9, 267}, {2, 301, 19}, {4500, 2}}; }

TEST_P(Kernel, ChannelMomentsAreMeansAndSquaredDeviations) {
  for (const Shape& shape : channel_shapes()) check_moments(*this, random(shape));
  check_moments(*this, random({1, 5}));
  EXPECT_TRUE(equals(moments_of(*this, blank({0, 3})), Values(8)));
}

TEST_P(Kernel, ChannelMomentsDoNotCancel) {
  const double mean = dtype() == kFp32 ? 1e4 : 5;
  Values values = read(random({3000, 3}, kFp32, 0.1f));
  for (double& value : values) value += mean;
  check_moments(*this, tensor(values, {3000, 3}, dtype()), 0.1);
  values[0] = 0;  // Nor may they lean on the first row being typical.
  check_moments(*this, tensor(values, {3000, 3}, dtype()), mean);
}

TEST_P(Kernel, BatchNormOfAConstantChannelIsItsBias) {
  const Values levels{0.1, -1234.567, 0};
  const Tensor x = tensor(tabulate(3 * 2999, [&](int64_t i) { return levels[i % 3]; }), {2999, 3}, dtype());
  const Tensor bias = random({3});
  const Values biases = read(bias);
  const Tensor y = blank(x.shape());
  kernels::batch_norm(backend(), y, x, statistics_of(*this, x), random({3}), bias);
  EXPECT_TRUE(equals(y, tabulate(x.numel(), [&](int64_t i) { return biases[i % 3]; })));
}

TEST_F(Fp32Kernel, BatchNormCountsAndSquaresPastTheRangeOfFp16) {
  constexpr int64_t kRows = 2 * 256 * 256;
  const Values signs = tabulate(kRows, [](int64_t i) { return i % 2 == 0 ? 1 : -1; });
  const Tensor x = tensor(tabulate(kRows, [&](int64_t i) { return 300 * signs[i]; }), {kRows, 1}, DType::kFloat16);
  check_moments(*this, x, 300);
  const Tensor y = blank(x.shape(), x.dtype());
  kernels::batch_norm(backend(), y, x, statistics_of(*this, x), scalar(1), scalar(0));
  EXPECT_TRUE(equals(y, signs));
}

/// What merge_moments writes. The running mean starts at 2, the variance at 1, and the count of batches at 41.
class Merge {
 public:
  Merge(Workbench& bench, int64_t channels)
      : statistics(bench.blank({statistics_numel(channels)}, kFp32)),
        running{bench.tensor(Values(channels, 2), {channels}, bench.dtype()),
                bench.tensor(Values(channels, 1), {channels}, bench.dtype()),
                to_device(bench.backend().device(), std::vector<int64_t>{41}, {}), 0.25f},
        bench_(bench) {}

  void operator()(const Tensor& moments) const {
    kernels::merge_moments(bench_.backend(), statistics, running, moments, kEpsilon);
  }
  int64_t batches() const { return to_host<int64_t>(bench_.backend().device(), running.batches)[0]; }

  Tensor statistics;
  kernels::RunningStatistics running;

 private:
  Workbench& bench_;
};

TEST_P(Kernel, MergeMomentsWeighsUnequalAndEmptyRanksExactly) {
  constexpr int64_t kChannels = 259;
  const Tensor x = random({12, kChannels});
  const Tensor moments = blank({5, moments_numel(kChannels)}, kFp32);
  const std::array<int64_t, 6> bounds{0, 0, 8, 9, 9, 12};
  for (int64_t rank = 0; rank < 5; ++rank) {
    kernels::channel_moments(backend(), moments.slice(rank, 1), x.slice(bounds[rank], bounds[rank + 1] - bounds[rank]));
  }
  const Merge merge(*this, kChannels);
  merge(moments);

  const Columns all(read(x), kChannels);
  const auto statistic = [&](int64_t i) {
    return i < kChannels ? all.mean[i] : i < 2 * kChannels ? all.inverse_deviation(i - kChannels) : 1.0 / 12;
  };
  const auto mean = [&](int64_t i) { return 0.75 * 2 + 0.25 * all.mean[i]; };
  const auto variance = [&](int64_t i) { return 0.75 * 1 + 0.25 * all.squares[i] / 11; };
  EXPECT_TRUE(holds(merge.statistics, tabulate(merge.statistics.numel(), statistic), sum_tolerance(0)));
  EXPECT_TRUE(holds(merge.running.mean, tabulate(kChannels, mean), sum_tolerance(0)));
  EXPECT_TRUE(holds(merge.running.variance, tabulate(kChannels, variance), sum_tolerance(0)));
  EXPECT_EQ(merge.batches(), 42);
}

TEST_P(Kernel, MergeMomentsLeavesRunningStatisticsAloneBelowTwoValues) {
  const double flat = 1 / std::sqrt(double{kEpsilon});
  const Merge merge(*this, 1);
  merge(tensor(Values(8), {2, 4}, kFp32));
  EXPECT_TRUE(equals(merge.statistics, {0, flat, 0}));
  merge(tensor({0, 0, 0, 0, 7, 0, 0, 1}, {2, 4}, kFp32));
  EXPECT_TRUE(equals(merge.statistics, {7, flat, 1}));
  EXPECT_TRUE(equals(merge.running.mean, {2}));
  EXPECT_TRUE(equals(merge.running.variance, {1}));
  EXPECT_EQ(merge.batches(), 43);
}

/// The ranks' means all but cancel, so what is left shows a count that is off by one.
TEST_F(Fp32Kernel, MergeMomentsKeepsCountsThatFp32Cannot) {
  const Merge merge(*this, 1);
  merge(tensor({1024, 0, 5, 3, -1024, 0, 5, 2}, {2, 4}, kFp32));
  const double count = 10 * kCountBase + 5;
  EXPECT_TRUE(agree(read(merge.statistics), {1024 / count, 1.0 / 1024, 1 / count}, 2 * roundoff(kFp32), 0));
}

TEST_P(Kernel, BatchNormAndItsGradientsFollowTheirFormulas) {
  bool mixed = false;
  for (const Shape& shape : channel_shapes()) {
    SCOPED_TRACE(to_string(shape));
    const int64_t channels = shape.columns();
    mixed = !mixed;
    const DType parameters = !mixed ? dtype() : dtype() == kFp32 ? DType::kFloat16 : kFp32;
    const Tensor x = random(shape);
    const Tensor dy = random(shape);
    const Tensor weight = random({channels}, parameters);
    const Tensor bias = random({channels}, parameters);
    const Values xs = read(x);
    const Values dys = read(dy);
    const Values weights = read(weight);
    const Tensor statistics = statistics_of(*this, x);
    const Tensor y = blank(shape);
    kernels::batch_norm(backend(), y, x, statistics, weight, bias);
    const double tolerance = 4 * sum_tolerance(0);  // The weight and the inverse deviation magnify errors.
    EXPECT_TRUE(holds(y, normalize(xs, weights, read(bias)), tolerance));

    const Values normal = normalize(xs, Values(channels, 1), Values(channels));
    const Values dbias = column_sums(dys, channels);
    const Values dweight = column_sums(tabulate(x.numel(), [&](int64_t i) { return dys[i] * normal[i]; }), channels);
    const Tensor sums = blank({2, channels}, kFp32);
    kernels::batch_norm_sums(backend(), sums, dy, x, statistics);
    EXPECT_TRUE(holds(sums.slice(0, 1), dbias, sum_tolerance(shape.rows())));
    EXPECT_TRUE(holds(sums.slice(1, 1), dweight, sum_tolerance(shape.rows())));

    const Columns columns(xs, channels);
    const Values dxs = tabulate(x.numel(), [&](int64_t i) {
      const int64_t c = i % channels;
      return (dys[i] - (dbias[c] + normal[i] * dweight[c]) / columns.count) * weights[c] * columns.inverse_deviation(c);
    });
    for (const auto write : kWrites) {
      const Result dx = result(shape, dtype(), write);
      kernels::batch_norm_backward(backend(), dx, dy, statistics, weight, x, sums);
      EXPECT_TRUE(holds(dx, dxs, tolerance));
    }
  }
}

/// The ranks' sums, added, give each the gradient of the whole batch.
TEST_F(Fp32Kernel, BatchNormBackwardMatchesFiniteDifferencesAcrossRanks) {
  const Tensor x = random({7, 3});
  const Tensor dy = random({7, 3});
  const Tensor weight = random({3});
  const Tensor statistics = statistics_of(*this, x);
  const Tensor sums = blank({3, 6});
  const std::array<std::pair<int64_t, int64_t>, 3> ranks{{{0, 5}, {5, 0}, {5, 2}}};
  for (int64_t rank = 0; rank < 3; ++rank) {
    const auto [first, rows] = ranks[rank];
    kernels::batch_norm_sums(backend(), sums.slice(rank, 1), dy.slice(first, rows), x.slice(first, rows), statistics);
  }
  const Tensor total = tensor(column_sums(read(sums), 6), {2, 3}, kFp32);
  const Tensor dx = blank({7, 3});
  for (const auto& [first, rows] : ranks) {
    kernels::batch_norm_backward(backend(), dx.slice(first, rows), dy.slice(first, rows), statistics, weight,
                                 x.slice(first, rows), total);
  }
  const Values dys = read(dy);
  const Values weights = read(weight);
  const auto loss = [&](const Values& at) { return dot(dys, normalize(at, weights, Values(3))); };
  EXPECT_TRUE(holds(dx, numeric_gradient(read(x), loss), sum_tolerance(7)));
}

TEST_P(Kernel, FixedStatisticsMakeBatchNormLinear) {
  constexpr int64_t kChannels = 261;
  const Tensor mean = random({kChannels});
  const Values variances = tabulate(kChannels, [](int64_t i) { return 0.5 + static_cast<double>(i % 7); });
  const Tensor statistics = blank({statistics_numel(kChannels)}, kFp32);
  kernels::fixed_statistics(backend(), statistics, mean, tensor(variances, {kChannels}, dtype()), kEpsilon);
  const Values scales = tabulate(kChannels, [&](int64_t i) { return 1 / std::sqrt(variances[i] + kEpsilon); });
  EXPECT_TRUE(equals(statistics.slice(0, kChannels), read(mean)));
  EXPECT_TRUE(agree(read(statistics.slice(kChannels, kChannels)), scales, 4 * roundoff(kFp32), 0));
  EXPECT_TRUE(equals(statistics.slice(2 * kChannels, 1), {0}));

  const Tensor dy = random({5, kChannels});
  const Tensor weight = random({kChannels}, kFp32);
  const Values dys = read(dy);
  const Values weights = read(weight);
  const auto expected = [&](int64_t i) { return dys[i] * weights[i % kChannels] * scales[i % kChannels]; };
  for (const auto write : kWrites) {
    const Result dx = result(dy.shape(), dtype(), write);
    kernels::batch_norm_backward(backend(), dx, dy, statistics, weight);
    EXPECT_TRUE(holds(dx, tabulate(dy.numel(), expected), sum_tolerance(0)));
  }
}

}  // namespace
}  // namespace fsdp::test
