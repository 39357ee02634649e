// Sizes at which a back end divides its work differently: rows that outgrow a block's registers, many bands of rows,
// very frequent ids. They are too large for finite differences, so the expected values are in closed form.
#include <cmath>

#include "tests/kernels/workbench.h"

namespace fsdp::test {
namespace {

/// Makes each row `times` as long, by repeating it.
Values widen(const Values& matrix, int64_t columns, int64_t times) {
  return tabulate(std::ssize(matrix) * times,
                  [&](int64_t i) { return matrix[i / (columns * times) * columns + i % columns]; });
}

/// A row that is repeated keeps its statistics, so its results repeat too. Short rows have tests of their own.
TEST_P(Kernel, LayerNormOfALongRowRepeatsThatOfItsPeriod) {
  constexpr int64_t kRows = 3;
  constexpr int64_t kPeriod = 37;
  const std::array period{read(random({kRows, kPeriod})), read(random({kRows, kPeriod})), read(random({kPeriod}))};
  const auto results = [&](int64_t times, DType type) {
    const Shape shape{kRows, kPeriod * times};
    const Tensor x = tensor(widen(period[0], kPeriod, times), shape, type);
    const Tensor dy = tensor(widen(period[1], kPeriod, times), shape, type);
    const Tensor weight = tensor(widen(period[2], kPeriod, times), {shape.columns()}, type);
    const Tensor statistics = blank({kRows, 2}, kFp32);
    std::array out{blank(shape, type), blank(shape, type), blank(weight.shape(), type), blank(weight.shape(), type)};
    kernels::layer_norm(backend(), out[0], statistics, x, weight, weight, 1e-5f);
    kernels::layer_norm_backward(backend(), out[1], out[2], out[3], dy, x, statistics, weight);
    return out;
  };
  const auto expected = results(1, kFp32);
  for (const int64_t times : {70, 251}) {
    const auto actual = results(times, dtype());
    for (size_t i = 0; i < actual.size(); ++i) {
      // Both sides carry a handful of fp32 roundings of up to 5e-7.
      EXPECT_TRUE(holds(actual[i], widen(read(expected[i]), kPeriod, times), 8e-6)) << "result " << i;
    }
  }
}

TEST_P(Kernel, CrossEntropyTakesALargeOddVocabulary) {
  constexpr int32_t kClasses = 16411;
  const std::vector<int32_t> targets{0, 1, 8191, 8200, kClasses - 1};
  const int64_t rows = std::ssize(targets);
  const Tensor logits = random({rows, kClasses});
  const Values x = read(logits);
  Values sums(rows);
  for (int64_t i = 0; i < logits.numel(); ++i) sums[i / kClasses] += std::exp(x[i]);
  const Values expected_losses =
      tabulate(rows, [&](int64_t row) { return std::log(sums[row]) - x[row * kClasses + targets[row]]; });
  const Values expected_gradient = tabulate(logits.numel(), [&](int64_t i) {
    return std::exp(x[i]) / sums[i / kClasses] - (i % kClasses == targets[i / kClasses] ? 1 : 0);
  });

  // The log-sum-exp is near 10, where an ulp is 1e-6, and its error is a relative one in probabilities below 0.01.
  const Tensor losses = blank({rows}, kFp32);
  const Tensor log_sum_exp = blank({rows}, kFp32);
  kernels::cross_entropy(backend(), losses, log_sum_exp, logits, ids(targets));
  kernels::cross_entropy_backward(backend(), logits, scalar(1), logits, log_sum_exp, ids(targets));
  EXPECT_TRUE(holds(losses, expected_losses, 3e-6));
  EXPECT_TRUE(holds(logits, expected_gradient, 3e-8));
}

/// The values are from -3 to 3, so that sums of them are exact in fp32 in any order.
Values small_integers(int64_t count) {
  const std::vector<int32_t> drawn = random_ids(count, 7, count);
  return tabulate(count, [&](int64_t i) { return drawn[i] - 3; });
}

TEST_P(Kernel, SumRowsCountsEachOfManyRowsOnce) {
  constexpr int64_t kRows = 17001;
  const Values x = small_integers(kRows * 3);
  Values sums(3);
  for (int64_t i = 0; i < kRows * 3; ++i) sums[i % 3] += x[i];
  const Tensor y = blank({3});
  kernels::sum_rows(backend(), y, tensor(x, {kRows, 3}, dtype()));
  EXPECT_TRUE(equals(y, sums));
}

TEST_P(Kernel, EmbeddingGradientCountsFrequentAndRareIdsOnce) {
  constexpr int32_t kRows = 400;
  constexpr int64_t kColumns = 9;
  for (const int64_t count : {512, 4099}) {
    std::vector<int32_t> chosen = random_ids(count, 2 * kRows, count);
    for (int32_t& id : chosen) id = id < kRows ? id : id % 3 * 199;
    const Values dy = small_integers(count * kColumns);
    Values sums(kRows * kColumns);
    for (int64_t i = 0; i < count * kColumns; ++i) sums[chosen[i / kColumns] * kColumns + i % kColumns] += dy[i];
    const Tensor dtable = blank({kRows, kColumns});
    kernels::embedding_backward(backend(), dtable, tensor(dy, {count, kColumns}, dtype()), ids(chosen));
    EXPECT_TRUE(equals(dtable, sums));
  }
}

TEST_F(Fp32Kernel, ExactSumsCountEachOfManyTermsOnce) {
  constexpr int64_t kCount = 70001;
  const Values values = small_integers(kCount);
  const Tensor x = tensor(values, {kCount}, kFp32);
  const Tensor sum = blank({});
  const Tensor squares = kernels::make_exact_total(backend());
  kernels::total(backend(), sum, x);
  kernels::add_to_norm(backend(), squares, x);
  EXPECT_TRUE(equals(sum, {dot(values, Values(kCount, 1))}));
  EXPECT_EQ(kernels::read_exact_total(backend(), squares), dot(values, values));
}

}  // namespace
}  // namespace fsdp::test
