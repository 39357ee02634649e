#include "kernels/distributions/distributions.h"

#include <algorithm>
#include <cmath>

#include "tests/kernels/sums.h"
#include "tests/kernels/workbench.h"

namespace fsdp::test {
namespace {

/// Short rows, rows that outgrow a GPU block's registers, and enough rows for several bands.
std::vector<Shape> matrices() { return {{1, 1}, {2, 5, 7}, {9, 64}, {3, 601}, {2, 4501}, {1100, 9}, {0, 4}}; }

double log_sum_exp(const Values& values) {
  if (values.empty()) return -kInfinity;
  const double peak = std::ranges::max(values);
  double sum = 0;
  for (const double value : values) sum += std::exp(value - peak);
  return peak + std::log(sum);
}

Values exact_log_softmax(const Values& x, double factor, const Values& shift) {
  const int64_t columns = std::ssize(shift);
  Values y;
  for (int64_t first = 0; first < std::ssize(x); first += columns) {
    const Values logits = tabulate(columns, [&](int64_t i) { return x[first + i] * factor - shift[i]; });
    const double total = log_sum_exp(logits);
    for (const double logit : logits) y.push_back(logit - total);
  }
  return y;
}

/// A few roundings of logits, which reach about five deviations.
double logit_tolerance(float factor) { return sum_tolerance(0) * std::max(std::abs(factor), 1.0f); }

TEST_F(Fp32Kernel, LogSoftmaxScalesAndShiftsWithoutOverflow) {
  for (const Shape& shape : matrices()) {
    SCOPED_TRACE(to_string(shape));
    for (const float factor : {0.5f, -1.0f, 100.0f}) {
      const Tensor x = random(shape);
      const Tensor shift = random({shape.columns()});
      const Values xs = read(x);
      const Tensor y = blank(shape);
      kernels::log_softmax(backend(), y, x, factor, shift);
      EXPECT_TRUE(holds(y, exact_log_softmax(xs, factor, read(shift)), logit_tolerance(factor)));
      kernels::log_softmax(backend(), x, x, factor);
      EXPECT_TRUE(holds(x, exact_log_softmax(xs, factor, Values(shape.columns())), logit_tolerance(factor)));
    }
  }
}

TEST_F(Fp32Kernel, LogSoftmaxKeepsImpossibleClassesAndSpreadsNaNOverItsRowOnly) {
  const Tensor x = tensor({-kInfinity, 3, -kInfinity, 1, kNaN, 2, -1e30, -1e30, 5}, {3, 3}, kFp32);
  kernels::log_softmax(backend(), x, x, 1);
  EXPECT_TRUE(equals(x, {-kInfinity, 0, -kInfinity, kNaN, kNaN, kNaN, -1e30, -1e30, 0}));
}

TEST_F(Fp32Kernel, LogSumExpColumnsNeitherOverflowsNorVanishes) {
  for (const Shape& shape : matrices()) {
    if (shape.rows() == 0) continue;
    SCOPED_TRACE(to_string(shape));
    const Tensor x = random(shape);
    const Values xs = read(x);
    for (const float factor : {1.0f, 200.0f}) {
      const Tensor y = blank({shape.columns()});
      kernels::log_sum_exp_columns(backend(), y, x, factor);
      const auto expected = [&](int64_t column) {
        return log_sum_exp(
            tabulate(shape.rows(), [&](int64_t i) { return xs[i * shape.columns() + column] * factor; }));
      };
      EXPECT_TRUE(holds(y, tabulate(shape.columns(), expected), logit_tolerance(factor)));
    }
  }
}

TEST_F(Fp32Kernel, LogSumExpOfNothingIsMinusInfinity) {
  const Tensor y = blank({3});
  kernels::log_sum_exp_columns(backend(), y, blank({0, 3}));
  EXPECT_TRUE(equals(y, Values(3, -kInfinity)));
  for (const int64_t rows : {2, 2100}) {
    Values values(3 * rows, -kInfinity);
    values[values.size() - 2] = -7;
    values.back() = kNaN;
    kernels::log_sum_exp_columns(backend(), y, tensor(values, {rows, 3}, kFp32), 2);
    EXPECT_TRUE(equals(y, {-kInfinity, -14, kNaN}));
  }
}

TEST_F(Fp32Kernel, SoftCrossEntropyWeighsEachRowsLogarithms) {
  for (const Shape& shape : matrices()) {
    SCOPED_TRACE(to_string(shape));
    const auto distribution = [&] {
      return tensor(exact_log_softmax(read(random(shape)), 1, Values(shape.columns())), shape, kFp32);
    };
    const Tensor log_p = distribution();
    const Tensor log_q = distribution();
    const Values log_ps = read(log_p);
    const Values log_qs = read(log_q);
    Values expected(shape.rows());
    for (int64_t i = 0; i < shape.numel(); ++i) expected[i / shape.columns()] -= std::exp(log_qs[i]) * log_ps[i];
    const Tensor losses = blank({shape.rows()});
    kernels::soft_cross_entropy(backend(), losses, log_p, log_q);
    EXPECT_TRUE(agree(read(losses), expected, sum_tolerance(0), 0));  // The terms share a sign.
  }
}

TEST_F(Fp32Kernel, SoftCrossEntropyBackwardMatchesFiniteDifferences) {
  constexpr float kFactor = 3;
  const Shape shape{5, 19};
  const Values no_shift(19);
  const Values xs = read(random(shape));
  Values log_qs = read(random(shape));
  log_qs[4] = -kInfinity;
  log_qs = exact_log_softmax(log_qs, 1, no_shift);
  const Values qs = tabulate(shape.numel(), [&](int64_t i) { return std::exp(log_qs[i]); });
  const auto loss = [&](const Values& x) { return -0.25 * dot(qs, exact_log_softmax(x, kFactor, no_shift)); };
  const Tensor log_p = tensor(exact_log_softmax(xs, kFactor, no_shift), shape, kFp32);
  for (const auto write : kWrites) {
    const Result dx = result(shape, kFp32, write);
    kernels::soft_cross_entropy_backward(backend(), dx, scalar(0.25), log_p, tensor(log_qs, shape, kFp32), kFactor);
    EXPECT_TRUE(holds(dx, numeric_gradient(xs, loss), 4 * roundoff(kFp32)));
  }
}

}  // namespace
}  // namespace fsdp::test
