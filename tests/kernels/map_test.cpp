// The map kernel's accuracy and its walks through memory. tests/nn/math_test.cpp checks every gradient.
#include "kernels/map/map.h"

#include <cmath>

#include "tests/kernels/workbench.h"

namespace fsdp::test {
namespace {

using kernels::Function;

/// Powers of two across all of fp32 with both signs, ordinary values, and every special one.
Values arguments_of_all_sizes() {
  Values values{0, -0.0, kInfinity, -kInfinity, kNaN, 0.5, -2.5, 88.7, 88.8, -103, -1, 1e-45};
  for (int exponent = -140; exponent < 128; exponent += 3) {
    for (const double sign : {-1.0, 1.0}) values.push_back(sign * std::ldexp(1.37, exponent));
  }
  for (const float x : random_floats(400, 1, 3)) values.push_back(x);
  for (double& x : values) x = round_to(kFp32, x);
  return values;
}

TEST_F(Fp32Kernel, MapFunctionsAreWithinFourUlpsForEveryArgument) {
  const auto softplus = [](double x) { return std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x))); };
  const std::vector<std::pair<Function, std::function<double(double)>>> functions{
      {Function::kRsqrt, [](double x) { return 1 / std::sqrt(x); }},
      {Function::kExp, ::expl},
      {Function::kExpm1, ::expm1l},
      {Function::kLog, ::logl},
      {Function::kLog1p, ::log1pl},
      {Function::kSin, ::sinl},
      {Function::kCos, ::cosl},
      {Function::kTanh, ::tanhl},
      {Function::kSigmoid, [](double x) { return 1 / (1 + std::exp(-x)); }},
      {Function::kSoftplus, softplus},
      {Function::kLogSigmoid, [&](double x) { return -softplus(-x); }},
      {Function::kFloor, ::floorl},
      {Function::kRound, ::rintl},
      {Function::kPower, [](double x) { return std::pow(x, 3); }},
      {Function::kMaximum, [](double x) { return std::isnan(x) ? x : std::max(x, 3.0); }},
      {Function::kMinimum, [](double x) { return std::isnan(x) ? x : std::min(x, 3.0); }},
      {Function::kNotEqual, [](double x) { return x != 3; }}};
  const Values arguments = arguments_of_all_sizes();
  const Tensor x = tensor(arguments, {std::ssize(arguments)}, kFp32);
  for (const auto& [function, exact] : functions) {
    const Tensor y = blank(x.shape());
    kernels::map(backend(), y, function, x, 3.0);
    const Values actual = read(y);
    for (size_t i = 0; i < arguments.size(); ++i) {
      const bool angle = function == Function::kSin || function == Function::kCos;
      if (angle && std::isfinite(arguments[i]) && std::abs(arguments[i]) > 1e8) continue;  // A GPU promises no more.
      const double expected = round_to(kFp32, exact(arguments[i]));
      const bool same = actual[i] == expected || (std::isnan(actual[i]) && std::isnan(expected));
      ASSERT_TRUE(same || std::abs(actual[i] - expected) < 4 * 0x1p-23 * std::max(std::abs(expected), 0x1p-126))
          << "function " << static_cast<int>(function) << " of " << arguments[i] << " is " << actual[i] << ", not "
          << expected;
    }
  }
}

TEST_P(Kernel, MapGivesAnElementTheSameBitsWhereverItLies) {
  const Tensor x = random({1100}, dtype(), 5000);
  const Tensor small = random(x.shape());
  for (const auto& [function, a] : {std::pair{Function::kSin, x}, {Function::kSilu, small}, {Function::kDivide, x}}) {
    const Tensor whole = blank(x.shape());
    const Tensor pieces = blank(x.shape());
    kernels::map(backend(), whole, function, a, small);
    for (int64_t first = 0, count = 1; first < x.numel(); first += count, count = std::min(3 * count, 1100 - first)) {
      kernels::map(backend(), pieces.slice(first, count), function, a.slice(first, count), small.slice(first, count));
    }
    EXPECT_TRUE(equals(pieces, read(whole)));
  }
}

TEST_P(Kernel, MapBroadcastsRowsAndColumnsAcrossItsBlocks) {
  for (const int64_t columns : {3, 64, 1031}) {
    const Tensor column = random({2, 19, 1}, kFp32);
    const Tensor row = random({2, 1, columns});
    const Values a = read(column);
    const Values b = read(row);
    const Values expected = tabulate(
        38 * columns, [&](int64_t i) { return a[i / columns] - b[i / (19 * columns) * columns + i % columns]; });
    for (const kernels::Write write : kWrites) {
      const Result y = result({2, 19, columns}, dtype(), write);
      kernels::map(backend(), y, Function::kSubtract, column, row);
      EXPECT_TRUE(holds(y, expected, 1e-6));
    }
  }
}

TEST_P(Kernel, PermuteAndCopyRangeMoveEveryElementOnce) {
  const Tensor x = random({5, 7, 33});
  const Values from = read(x);
  for (const kernels::Write write : kWrites) {
    const Result turned = result({33, 5, 7}, dtype(), write);
    kernels::permute(backend(), turned, x, std::array{2, 0, 1});
    EXPECT_TRUE(holds(turned, tabulate(x.numel(), [&](int64_t i) { return from[i % 35 * 33 + i / 35]; }), 1e-6));
  }
  for (const int64_t count : {1, 20}) {
    const Tensor y = random({5, 7, 24});
    const Values before = read(y);
    kernels::copy_range(backend(), y, 3, x, 9, count, 2);
    EXPECT_TRUE(equals(y, tabulate(y.numel(), [&](int64_t i) {
                         const int64_t entry = i % 24 - 3;
                         return entry >= 0 && entry < count ? from[i / 24 * 33 + 9 + entry] : before[i];
                       })));
  }
}

}  // namespace
}  // namespace fsdp::test
