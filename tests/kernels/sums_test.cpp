#include <algorithm>
#include <cmath>
#include <random>

#include "kernels/sums/exact_sum.h"
#include "tests/kernels/workbench.h"

namespace fsdp::test {
namespace {

using kernels::ExactSum;
using kernels::kSumBlock;

/// Terms from all over fp32's range, denormals too, that cancel except for `remainder`.
Values cancelling_terms(double remainder, uint64_t seed) {
  std::mt19937_64 generator(seed);
  Values terms{remainder};
  for (const float value : random_floats(300, seed)) {
    const float term = std::ldexp(value, static_cast<int>(generator() % 270) - 145);
    terms.insert(terms.end(), {term, -term});
  }
  std::ranges::shuffle(terms, generator);
  return terms;
}

std::vector<int64_t> words_of(Workbench& bench, const Tensor& total) {
  return to_host<int64_t>(bench.backend().device(), total);
}

TEST(CpuExactSum, HoldsEveryFloatExactly) {
  for (int exponent = -149; exponent <= 127; ++exponent) {
    for (const float fraction : {1.0f, -1.9999999f}) {
      const float term = std::ldexp(fraction, exponent);
      ExactSum sum;
      for (int copy = 0; copy < 3; ++copy) sum.add(term);
      EXPECT_EQ(sum.value(), 3.0 * term);
    }
  }
}

TEST(CpuExactSum, BorrowsAcrossDigits) {
  ExactSum sum;
  for (const float term : {0x1p43f, -0x1.fffffep42f, -0x1p19f, -0x1p-100f}) sum.add(term);
  EXPECT_EQ(sum.value(), -0x1p-100);
}

TEST_F(Fp32Kernel, TotalIsExactWhateverTheOrder) {
  for (const uint64_t seed : {1, 2, 3}) {
    const Values terms = cancelling_terms(0x1.234p-20, seed);
    const Tensor y = blank({});
    kernels::total(backend(), y, tensor(terms, {std::ssize(terms)}, kFp32));
    EXPECT_TRUE(equals(y, {0x1.234p-20}));
  }
}

TEST_F(Fp32Kernel, TotalFollowsTheRulesOfInfinityAndNaN) {
  const std::vector<std::pair<Values, double>> cases{
      {{}, 0},           {{1, kInfinity}, kInfinity},     {{-kInfinity, 1}, -kInfinity},
      {{1, kNaN}, kNaN}, {{kInfinity, -kInfinity}, kNaN}, {{3e38, 3e38}, kInfinity}};
  for (const auto& [terms, expected] : cases) {
    const Tensor y = scalar(7);
    kernels::total(backend(), y, tensor(terms, {std::ssize(terms)}, kFp32));
    EXPECT_TRUE(equals(y, {expected}));
  }
}

TEST_F(Fp32Kernel, ExactTotalsMergeByAddingTheirWords) {
  const Values terms = cancelling_terms(-3.5, 4);
  const Tensor x = tensor(terms, {std::ssize(terms)}, kFp32);
  const Tensor whole = kernels::make_exact_total(backend());
  std::vector<int64_t> merged(ExactSum::kWords);
  for (const auto& [first, count] : {std::pair(0, 1), {1, 0}, {1, 333}, {334, 267}}) {
    const Tensor part = kernels::make_exact_total(backend());
    kernels::add_exactly(backend(), part, x.slice(first, count));
    kernels::add_exactly(backend(), whole, x.slice(first, count));
    std::ranges::transform(merged, words_of(*this, part), merged.begin(), std::plus());
  }
  EXPECT_EQ(merged, words_of(*this, whole));
  EXPECT_EQ(kernels::read_exact_total(backend(), whole), -3.5);
}

TEST_F(Fp32Kernel, SquaredNormIsTheSameForAnySplitBetweenBlocks) {
  constexpr int64_t kCount = 21 * kSumBlock + 37;
  Values values = read(random({kCount}));
  const auto in_pieces = [&](const Tensor& x, int64_t piece) {
    const Tensor total = kernels::make_exact_total(backend());
    for (int64_t first = 0; first < x.numel(); first += piece) {
      kernels::add_to_norm(backend(), total, x.slice(first, std::min(piece, x.numel() - first)));
    }
    kernels::add_to_norm(backend(), total, x.slice(0, 0));
    return kernels::read_exact_total(backend(), total);
  };
  const Tensor x = tensor(values, {kCount}, kFp32);
  const double whole = in_pieces(x, kCount);
  EXPECT_NEAR(whole / dot(values, values), 1, 2e-7);  // Only the sums within blocks round.
  EXPECT_EQ(in_pieces(x, kSumBlock), whole);
  EXPECT_EQ(in_pieces(x, 5 * kSumBlock), whole);

  // Nor do the address, or the zeros that pad a shard, matter.
  values.insert(values.begin(), 0);
  values.resize(kCount + 201);
  EXPECT_EQ(in_pieces(tensor(values, {kCount + 201}, kFp32).slice(1, kCount + 200), kCount + 200), whole);
}

TEST_F(Fp32Kernel, ClipFactorShrinksOnlyANormAboveTheLimit) {
  struct Case {
    Values gradient;
    float limit;
    double norm, factor;
  };
  constexpr float kNoLimit = std::numeric_limits<float>::infinity();
  for (const Case& each : {Case{{3, -4}, 2, 5, 2 / (5.0f + 1e-6f)},
                           {{3, -4}, 6, 5, 1},
                           {{3, -4}, kNoLimit, 5, 1},
                           {{0, 0}, 1, 0, 1},
                           {{3, kInfinity}, 1, kInfinity, kNaN},
                           {{3, kNaN}, kNoLimit, kNaN, kNaN}}) {
    const Tensor squares = kernels::make_exact_total(backend());
    const Tensor norm = scalar(-1);
    const Tensor factor = scalar(-1);
    kernels::add_to_norm(backend(), squares, tensor(each.gradient, {2}, kFp32));
    kernels::clip_factor(backend(), norm, factor, squares, each.limit);
    EXPECT_TRUE(equals(norm, {each.norm}));
    EXPECT_TRUE(equals(factor, {each.factor}));
  }
}

TEST_F(Fp32Kernel, EveryNormIsUnscaledAndNoticesOneBadElement) {
  using kernels::Norm;
  constexpr int64_t kCount = 9001;
  constexpr float kLossScale = 1024;
  const Values values = read(random({kCount}));
  const auto measure = [&](const Values& gradient, Norm kind) {
    const Tensor x = tensor(gradient, {kCount}, kFp32);
    const Tensor total = kernels::make_exact_total(backend());
    const Tensor norm = scalar(-1);
    const Tensor factor = scalar(-1);
    kernels::add_to_norm(backend(), total, x.slice(0, 5000), kind);
    kernels::add_to_norm(backend(), total, x.slice(5000, kCount - 5000), kind);
    kernels::clip_factor(backend(), norm, factor, total, 1e-3F, kind, kLossScale);
    return std::pair(read(norm).front(), read(factor).front());
  };
  double sum = 0;
  double largest = 0;
  for (const double value : values) {
    sum += std::abs(value);
    largest = std::max(largest, std::abs(value));
  }
  for (const auto& [kind, scaled] :
       {std::pair(Norm::kTwo, std::sqrt(dot(values, values))), {Norm::kOne, sum}, {Norm::kMax, largest}}) {
    const auto [norm, factor] = measure(values, kind);
    EXPECT_NEAR(norm * kLossScale / scaled, 1, 3e-7);
    EXPECT_NEAR(factor * kLossScale * (norm + 1e-6) / 1e-3, 1, 5e-7);
    for (const double bad : {kNaN, -kInfinity}) {
      Values spoiled = values;
      spoiled[4321] = bad;
      EXPECT_TRUE(std::isnan(measure(spoiled, kind).second));
    }
  }
}

TEST_F(Fp32Kernel, PackColumnsLeavesTheOtherColumnsAlone) {
  const Tensor y = tensor(Values(14, 9), {2, 7}, DType::kBFloat16);
  kernels::pack_columns(backend(), y, 1, tensor({2, 4, 6, 8, 10, 12, 14, 16, 18, 20}, {2, 5}, kFp32), 0.5F);
  kernels::pack_columns(backend(), y, 7, tensor({}, {2, 0}, kFp32), 1);
  EXPECT_TRUE(equals(y, {9, 1, 2, 3, 4, 5, 9, 9, 6, 7, 8, 9, 10, 9}));
}

}  // namespace
}  // namespace fsdp::test
