#include <cmath>

#include "tests/kernels/sums.h"
#include "tests/kernels/workbench.h"

namespace fsdp::test {
namespace {

TEST_P(Kernel, SumRowsAddsTheLeadingDimensions) {
  const std::vector<std::pair<Shape, Shape>> cases{{{1, 1}, {1}}, {{3, 5, 7}, {7}},  {{3, 5, 7}, {5, 7}},
                                                   {{3, 5}, {}},  {{131, 40}, {40}}, {{0, 4}, {4}},
                                                   {{4, 0}, {0}}, {{2, 300}, {300}}};
  for (const auto& [whole, end] : cases) {
    const Tensor x = random(whole);
    for (const DType type : {dtype(), kFp32}) {
      for (const auto write : kWrites) {
        const Result y = result(end, type, write);
        kernels::sum_rows(backend(), y, x);
        const int64_t rows = whole.numel() / std::max<int64_t>(end.numel(), 1);
        EXPECT_TRUE(holds(y, column_sums(read(x), end.numel()), sum_tolerance(rows)));
      }
    }
  }
}

void check_matmul(Workbench& bench, int64_t m, int64_t n, int64_t k, bool transpose_a, bool transpose_b) {
  SCOPED_TRACE(testing::Message() << m << " by " << n << " by " << k << ", transposed " << transpose_a << transpose_b);
  const Tensor a = bench.random(transpose_a ? Shape{k, m} : Shape{m, k});
  const Tensor b = bench.random(transpose_b ? Shape{n, k} : Shape{k, n});
  const Values as = bench.read(a);
  const Values bs = bench.read(b);
  const Values expected = tabulate(m * n, [&](int64_t at) {
    const int64_t row = at / n;
    const int64_t column = at % n;
    double sum = 0;
    for (int64_t i = 0; i < k; ++i) {
      sum += as[transpose_a ? i * m + row : row * k + i] * bs[transpose_b ? column * k + i : i * n + column];
    }
    return sum;
  });
  for (const DType type : {bench.dtype(), kFp32}) {
    for (const auto write : kWrites) {
      const Workbench::Result c = bench.result({m, n}, type, write);
      kernels::matmul(bench.backend(), c, a, b, {transpose_a, transpose_b});
      EXPECT_TRUE(bench.holds_product(c, expected, sum_tolerance(k)));
    }
  }
  const Workbench::Result scaled = bench.result({m, n}, bench.dtype(), kernels::Write::kAdd);
  kernels::matmul(bench.backend(), scaled, a, b,
                  {.transpose_a = transpose_a, .transpose_b = transpose_b, .factor = -0.75F});
  EXPECT_TRUE(
      bench.holds_product(scaled, tabulate(m * n, [&](int64_t at) { return -0.75 * expected[at]; }), sum_tolerance(k)));

  const Tensor bias = bench.random({n});
  const Values biases = bench.read(bias);
  const Tensor c = bench.blank({m, n});
  kernels::matmul(bench.backend(), c, a, b, {transpose_a, transpose_b, bias});
  const Values added = tabulate(m * n, [&](int64_t at) { return biases[at % n]; });
  EXPECT_TRUE(bench.holds_product(c, expected, added, sum_tolerance(k)));
}

TEST_P(Kernel, MatmulMultipliesInEveryOrientation) {
  using Extents = std::array<int64_t, 3>;
  for (const auto& [m, n, k] : {Extents{1, 1, 1},
                                {5, 19, 7},
                                {16, 24, 32},
                                {33, 1, 70},
                                {0, 3, 4},
                                {3, 0, 4},
                                {3, 4, 0},
                                {1030, 2, 3},
                                {2, 1030, 3},
                                {3, 2, 1030},
                                {4101, 3, 2}}) {
    for (const int flags : {0, 1, 2, 3}) check_matmul(*this, m, n, k, (flags & 1) != 0, (flags & 2) != 0);
  }
}

TEST_P(Kernel, MatmulAppliesALinearLayerToOneToken) {
  for (const int64_t outputs : {1, 4, 11}) check_matmul(*this, 1, outputs, 301, false, true);
}

/// The three matmuls of a model's head, which a GPU pads.
TEST_P(Kernel, MatmulTakesALargeOddDimensionInEachPlace) {
  check_matmul(*this, 128, 131, 128, false, true);
  check_matmul(*this, 128, 128, 131, false, false);
  check_matmul(*this, 131, 128, 128, true, false);
}

/// With AVX2 the CPU packs blocks. These have several along each extent, and every size of tile at their edges.
TEST_F(Fp32Kernel, MatmulTakesSeveralBlocksEachWay) {
  for (const int flags : {0, 1, 2, 3}) {
    check_matmul(*this, 137, 291, 259, (flags & 1) != 0, (flags & 2) != 0);
    check_matmul(*this, 1039, 40, 9, (flags & 1) != 0, (flags & 2) != 0);
    for (int64_t rows = 7; rows < 12; ++rows)
      check_matmul(*this, rows, 33 + rows, 17, (flags & 1) != 0, (flags & 2) != 0);
  }
}

TEST_P(Kernel, MatmulForAWeightsGradientAlsoSumsThatOfTheBias) {
  for (const auto& [rows, inputs, outputs] :
       {std::array<int64_t, 3>{40, 8, 24}, {5, 7, 3}, {1, 8, 8}, {0, 4, 3}, {3, 0, 2}}) {
    const Tensor x = random({rows, inputs}), dy = random({rows, outputs});
    const Values xs = read(x), dys = read(dy);
    for (const bool out_in : {true, false}) {
      const Shape shape = out_in ? Shape{outputs, inputs} : Shape{inputs, outputs};
      Values expected(shape.numel());
      for (int64_t at = 0; at < shape.numel(); ++at) {
        const int64_t output = out_in ? at / inputs : at % outputs, input = out_in ? at % inputs : at / outputs;
        for (int64_t row = 0; row < rows; ++row) expected[at] += dys[row * outputs + output] * xs[row * inputs + input];
      }
      for (const DType type : {dtype(), kFp32}) {
        for (const auto write : kWrites) {
          const Result dweight = result(shape, type, write), dbias = result({outputs}, type, write);
          kernels::weight_gradient(backend(), dweight, dbias, dy, x, out_in);
          EXPECT_TRUE(holds_product(dweight, expected, sum_tolerance(rows)));
          EXPECT_TRUE(holds(dbias, column_sums(dys, outputs), sum_tolerance(rows)));
        }
      }
    }
  }
}

/// Back ends keep plans by shape, which must not keep a bias's address or presume its alignment.
TEST_P(Kernel, MatmulOfOneShapeTakesEachBiasThatItIsGiven) {
  const Tensor zeros = tensor(Values(64, 0), {8, 8}, dtype());
  const Tensor biases = random({16});
  for (const int64_t first : {0, 8, 1}) {
    const Tensor bias = biases.slice(first, 8);
    const Tensor c = blank({1, 8});
    kernels::matmul(backend(), c, zeros.slice(0, 1), zeros, {.bias = bias});
    EXPECT_TRUE(equals(c, read(bias)));
  }
}

/// The CPU takes the first shape as a batch of small products, and the second one product at a time.
TEST_P(Kernel, MatmulOfABatchMultipliesPairByPair) {
  for (const auto& [m, n, k] : {std::array<int64_t, 3>{5, 9, 7}, {1, 2, 90'000}}) {
    const Tensor a = random({2, k, m}, dtype(), 1 / std::sqrt(static_cast<float>(k)));
    const Tensor b = random({2, n, k});
    const Values left = read(a);
    const Values right = read(b);
    Values expected;
    for (int64_t i = 0; i < 2 * m * n; ++i) {
      const int64_t pair = i / (m * n);
      double& sum = expected.emplace_back();
      for (int64_t j = 0; j < k; ++j) sum += left[(pair * k + j) * m + i / n % m] * right[(pair * n + i % n) * k + j];
    }
    for (const kernels::Write write : kWrites) {
      const Result c = result({2, m, n}, dtype(), write);
      kernels::batched_matmul(backend(), c, a, b, {.a = true, .b = true});
      EXPECT_TRUE(holds(c, expected, 1e-4));  // A chain of 90,000 roundings of sums near 1 wanders by about 2e-5.
    }
  }
}

TEST_P(Kernel, MatmulSeesLeadingDimensionsAsRows) {
  const Tensor a = random({2, 3, 8});
  const Tensor b = random({8, 5});
  const Tensor flat = blank({6, 5});
  const Tensor batched = blank({2, 3, 5});
  kernels::matmul(backend(), flat, a.reshape({6, 8}), b);
  kernels::matmul(backend(), batched, a, b);
  EXPECT_TRUE(holds(batched, read(flat), 0));
}

constexpr float kEpsilon = 1e-3f;

/// Returns each row's mean and inverse deviation.
Values statistics_of(const Values& x, int64_t columns) {
  Values statistics;
  for (auto row = x.begin(); row != x.end(); row += columns) {
    const auto count = static_cast<double>(columns);
    const double mean = column_sums({row, row + columns}, 1)[0] / count;
    const Values centred = tabulate(columns, [&](int64_t i) { return row[i] - mean; });
    statistics.insert(statistics.end(), {mean, 1 / std::sqrt(dot(centred, centred) / count + kEpsilon)});
  }
  return statistics;
}

Values layer_norm_of(const Values& x, const Values& weight, const Values& bias) {
  const int64_t columns = std::ssize(weight);
  const Values statistics = statistics_of(x, columns);
  return tabulate(std::ssize(x), [&](int64_t i) {
    const double* row = &statistics[i / columns * 2];
    return (x[i] - row[0]) * row[1] * weight[i % columns] + bias[i % columns];
  });
}

/// Results are below 16, and a handful of fp32 roundings of up to 5e-7 lie on the way to each.
constexpr double kNormTolerance = 4e-6;

const std::array kNormShapes{Shape{0, 5}, Shape{3, 1}, Shape{2, 3, 13}, Shape{70, 24}, Shape{2, 1100}};

TEST_P(Kernel, LayerNormNormalisesEachRow) {
  for (const Shape& shape : kNormShapes) {
    const Tensor x = random(shape);
    const Tensor weight = random({shape.columns()});
    const Tensor bias = random({shape.columns()});
    const Tensor y = blank(shape);
    const Tensor statistics = blank({shape.rows(), 2}, kFp32);
    kernels::layer_norm(backend(), y, statistics, x, weight, bias, kEpsilon);
    EXPECT_TRUE(holds(y, layer_norm_of(read(x), read(weight), read(bias)), kNormTolerance));
    EXPECT_TRUE(holds(statistics, statistics_of(read(x), shape.columns()), kNormTolerance));
  }
}

TEST_F(Fp32Kernel, LayerNormKeepsASmallVarianceBesideALargeMean) {
  const Values x = tabulate(64, [](int64_t i) { return i % 2 == 0 ? 4095 : 4097; });
  const Tensor statistics = blank({1, 2});
  kernels::layer_norm(backend(), blank({64}), statistics, tensor(x, {64}, kFp32), random({64}), random({64}), kEpsilon);
  EXPECT_TRUE(holds(statistics, statistics_of(x, 64), kNormTolerance));
}

TEST_F(Fp32Kernel, LayerNormOfRowsWithoutColumnsHasZeroStatistics) {
  const Tensor statistics = blank({3, 2});
  kernels::layer_norm(backend(), blank({3, 0}), statistics, blank({3, 0}), blank({0}), blank({0}), kEpsilon);
  EXPECT_TRUE(equals(statistics, Values(6, 0)));
}

TEST_P(Kernel, LayerNormGradientsMatchFiniteDifferences) {
  for (const Shape& shape : kNormShapes) {
    const int64_t columns = shape.columns();
    const Tensor x = random(shape);
    const Tensor weight = random({columns});
    const Tensor dy = random(shape);
    const Values xs = read(x);
    const Values weights = read(weight);
    const Values dys = read(dy);
    const Values zeros(columns);
    const Tensor statistics = tensor(statistics_of(xs, columns), {shape.rows(), 2}, kFp32);
    Values dxs;
    for (int64_t first = 0; first < shape.numel(); first += columns) {
      const auto row = [&](const Values& all) { return Values(all.begin() + first, all.begin() + first + columns); };
      const auto loss = [&](const Values& at) { return dot(row(dys), layer_norm_of(at, weights, zeros)); };
      for (const double slope : numeric_gradient(row(xs), loss)) dxs.push_back(slope);
    }
    const Values dweights =
        numeric_gradient(weights, [&](const Values& at) { return dot(dys, layer_norm_of(xs, at, zeros)); });

    // Each bit of `wanted` asks for one gradient.
    for (const int wanted : {7, 6, 1, 2, 4, 0}) {
      for (const auto write : kWrites) {
        const DType wide = wanted == 7 ? kFp32 : dtype();
        const Result dx = (wanted & 1) != 0 ? result(shape, dtype(), write) : Result{};
        const Result dweight = (wanted & 2) != 0 ? result({columns}, wide, write) : Result{};
        const Result dbias = (wanted & 4) != 0 ? result({columns}, wide, write) : Result{};
        kernels::layer_norm_backward(backend(), dx, dweight, dbias, dy, x, statistics, weight);
        EXPECT_TRUE(!dx.tensor.defined() ? testing::AssertionSuccess() : holds(dx, dxs, kNormTolerance));
        for (const auto& [sum, expected] : {std::pair(dweight, dweights), {dbias, column_sums(dys, columns)}}) {
          if (!sum.tensor.defined()) continue;
          EXPECT_TRUE(holds(sum, expected, sum_tolerance(shape.rows())));
        }
      }
    }
  }
}

/// For rows of such lengths, a GPU computes all gradients in one kernel, by bands of rows.
TEST_P(Kernel, ANormsGradientsTogetherAreThoseOfSeparateCalls) {
  for (const Shape& shape : {Shape{77, 520}, Shape{19, 1203}}) {
    const Tensor x = random(shape), dy = random(shape), weight = random({shape.columns()});
    const Tensor statistics = tensor(statistics_of(read(x), shape.columns()), {shape.rows(), 2}, kFp32);
    const Tensor inverse_rms = random({shape.rows()}, kFp32, 0.5F);
    for (const bool centred : {true, false}) {
      const auto backward = [&](const kernels::Output& dx, const kernels::Output& dweight,
                                const kernels::Output& dbias) {
        centred ? kernels::layer_norm_backward(backend(), dx, dweight, dbias, dy, x, statistics, weight)
                : kernels::rms_norm_backward(backend(), dx, dweight, dy, x, inverse_rms, weight);
      };
      const Tensor dx_alone = blank(shape), dweight_alone = blank(weight.shape(), kFp32);
      backward(dx_alone, {}, {});
      backward({}, dweight_alone, {});
      const Tensor dx = blank(shape);
      const Result dweight = result(weight.shape(), kFp32, kernels::Write::kAdd);
      const Result dbias = result(weight.shape(), kFp32, kernels::Write::kOverwrite);
      backward(dx, dweight, dbias);
      EXPECT_TRUE(equals(dx, read(dx_alone)));
      EXPECT_TRUE(holds(dweight, read(dweight_alone), sum_tolerance(shape.rows())));
      if (!centred) continue;
      EXPECT_TRUE(holds(dbias, column_sums(read(dy), shape.columns()), sum_tolerance(shape.rows())));
    }
  }
}

TEST_P(Kernel, EmbeddingCopiesRowsAndItsGradientAddsThem) {
  constexpr int32_t kRows = 11;
  for (const auto& [count, columns] : {std::pair(0, 4), {3, 0}, {1, 1}, {6, 37}, {300, 24}}) {
    const std::vector<int32_t> chosen = random_ids(count, kRows, count);
    const Tensor table = random({kRows, columns});
    const Tensor dy = random({count, columns});
    const Values entries = read(table);
    const Values dys = read(dy);
    Values rows(dy.numel());
    Values sums(table.numel());
    for (int64_t i = 0; i < dy.numel(); ++i) {
      const int64_t entry = int64_t{chosen[i / columns]} * columns + i % columns;
      rows[i] = entries[entry];
      sums[entry] += dys[i];
    }
    const Tensor y = blank({count, columns});
    kernels::embedding(backend(), y, table, ids(chosen));
    EXPECT_TRUE(equals(y, rows));
    for (const DType type : {dtype(), kFp32}) {
      for (const auto write : kWrites) {
        const Result dtable = result(table.shape(), type, write);
        kernels::embedding_backward(backend(), dtable, dy, ids(chosen));
        EXPECT_TRUE(holds(dtable, sums, sum_tolerance(count / kRows)));
      }
    }
  }
}

TEST_P(Kernel, ThePaddingRowOfAnEmbeddingGetsNoGradient) {
  const Tensor dtable = blank({3, 1});
  kernels::embedding_backward(backend(), dtable, tensor({1, 2, 4, 8, 16}, {5, 1}, dtype()), ids({1, 0, 2, 1, 0}), 1);
  EXPECT_TRUE(equals(dtable, {18, 0, 4}));
}

}  // namespace
}  // namespace fsdp::test
