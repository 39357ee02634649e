#include <bit>
#include <cmath>
#include <numbers>

#include "tests/kernels/sums.h"
#include "tests/kernels/workbench.h"

namespace fsdp::test {
namespace {

constexpr std::array<int64_t, 7> kCounts{0, 1, 7, 16, 33, 264, 1031};
constexpr std::array kActivations{Activation::kGelu, Activation::kGeluTanh, Activation::kRelu};
constexpr std::array kDTypes{kFp32, DType::kBFloat16, DType::kFloat16};

/// A few fp32 roundings of numbers below 8, each at most 2.4e-7.
constexpr double kTolerance = 1e-6;

double activation_of(Activation activation, double x) {
  if (activation == Activation::kRelu) return std::max(x, 0.0);
  if (activation == Activation::kGelu) return x / 2 * (1 + std::erf(x / std::numbers::sqrt2));
  return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
}

double slope_of(Activation activation, double x) {
  if (activation == Activation::kRelu) return x > 0 ? 1 : 0;
  return numeric_gradient({x}, [&](const Values& point) { return activation_of(activation, point[0]); })[0];
}

TEST_P(Kernel, ZeroAndFillWriteEveryElement) {
  for (const int64_t count : kCounts) {
    const Tensor y = blank({count});
    kernels::fill(backend(), y, 0.3f);
    EXPECT_TRUE(equals(y, Values(count, 0.3f)));
    kernels::zero(backend(), y);
    EXPECT_TRUE(equals(y, Values(count, 0)));
  }
}

TEST_F(Fp32Kernel, ZeroTakesAnyDTypeAndOffset) {
  const Tensor bytes = to_device(backend().device(), std::vector<uint8_t>(9, 7), {9});
  kernels::zero(backend(), bytes.slice(1, 7));
  EXPECT_EQ(to_host<uint8_t>(backend().device(), bytes), (std::vector<uint8_t>{7, 0, 0, 0, 0, 0, 0, 0, 7}));
}

TEST_P(Kernel, ScaleConvertsBetweenAnyTwoDTypes) {
  for (const int64_t count : kCounts) {
    for (const DType to : kDTypes) {
      for (const auto write : kWrites) {
        const Tensor x = random({count});
        const Result y = result({count}, to, write);
        kernels::scale(backend(), y, x, -0.75f, scalar(1.25));
        const Values xs = read(x);
        EXPECT_TRUE(holds(y, tabulate(count, [&](int64_t i) { return xs[i] * -0.75 * 1.25; }), kTolerance));
      }
    }
  }
}

TEST_P(Kernel, CopyRoundsToNearestEvenAndKeepsInfinityAndNaN) {
  Values values{0, kInfinity, kNaN, 65504, 65519.996, 65520, 1e5, 3.39e38, std::numeric_limits<float>::max()};
  for (const int exponent : {-140, -133, -127, -26, -25, -24, -23, -15, -14, -1, 0, 15}) {
    for (const double tie : {0.0, 0x1p-8, 0x3p-8, 0x1p-11, 0x3p-11, 0.5, 1 - 0x1p-8, 1 - 0x1p-11}) {
      for (const double nudge : {-0x1p-23, 0.0, 0x1p-23}) values.push_back(std::ldexp(1 + tie + nudge, exponent));
    }
  }
  for (size_t i = 0, count = values.size(); i < count; ++i) values.push_back(-values[i]);
  const Shape shape{std::ssize(values)};
  const Tensor x = tensor(values, shape, kFp32);
  const Tensor narrow = blank(shape);
  const Tensor wide = blank(shape, kFp32);
  kernels::copy(backend(), narrow, x);
  kernels::copy(backend(), wide, narrow);
  EXPECT_TRUE(equals(narrow, read(x)));
  EXPECT_TRUE(equals(wide, read(narrow)));
}

TEST_P(Kernel, CopyKeepsANaNWhoseFractionWouldRoundAway) {
  const std::vector nans{std::bit_cast<float>(0x7fffffffU), std::bit_cast<float>(0xff800001U)};
  const Tensor y = random({2});
  kernels::copy(backend(), y, to_device(backend().device(), nans, {2}));
  EXPECT_TRUE(equals(y, {kNaN, kNaN}));
}

TEST_P(Kernel, AddRepeatsItsSecondOperand) {
  const std::vector<std::pair<Shape, Shape>> cases{{{3, 5, 7}, {7}}, {{3, 5, 7}, {5, 7}}, {{3, 5, 7}, {3, 5, 7}},
                                                   {{3, 5}, {}},     {{9, 40}, {40}},     {{0, 4}, {4}},
                                                   {{4, 0}, {0}}};
  for (const auto& shapes : cases) {
    const Tensor a = random(shapes.first);
    const Tensor b = random(shapes.second);
    const Values as = read(a);
    const Values bs = read(b);
    const Values expected = tabulate(a.numel(), [&](int64_t i) { return as[i] + bs[i % bs.size()]; });
    for (const Tensor& y : {blank(a.shape()), a}) {
      kernels::add(backend(), y, a, b);
      EXPECT_TRUE(holds(y, expected, kTolerance));
    }
  }
}

TEST_P(Kernel, ActivationsMatchTheirDefinitions) {
  for (const Activation activation : kActivations) {
    for (const int64_t count : kCounts) {
      const Tensor x = random({count}, dtype(), 2);
      const Values xs = read(x);
      for (const Tensor& y : {blank({count}), x}) {
        kernels::activate(backend(), y, x, activation);
        EXPECT_TRUE(holds(y, tabulate(count, [&](int64_t i) { return activation_of(activation, xs[i]); }), kTolerance));
      }
    }
  }
}

TEST_P(Kernel, ActivationGradientsMatchFiniteDifferences) {
  for (const Activation activation : kActivations) {
    for (const int64_t count : kCounts) {
      const Tensor x = random({count}, dtype(), 2);
      const Tensor dy = random({count});
      const Values xs = read(x);
      const Values dys = read(dy);
      const Values expected = tabulate(count, [&](int64_t i) { return dys[i] * slope_of(activation, xs[i]); });
      for (const auto write : kWrites) {
        const Result dx = result({count}, dtype(), write);
        kernels::activate_backward(backend(), dx, dy, x, activation);
        EXPECT_TRUE(holds(dx, expected, kTolerance));
      }
      kernels::activate_backward(backend(), dy, dy, x, activation);
      EXPECT_TRUE(holds(dy, expected, kTolerance));
    }
  }
}

TEST_P(Kernel, MatmulMultipliesByTheSlopeOfAnActivation) {
  for (const auto [m, n, k] : {std::array<int64_t, 3>{5, 16, 8}, {3, 7, 5}, {2, 8, 0}, {8, 8, 1}, {13, 136, 264}}) {
    const Tensor a = random({m, k}, dtype(), 1 / std::sqrt(static_cast<float>(k + 1)));
    const Tensor b = random({k, n});
    const Tensor x = random({m, n}, dtype(), 2);
    const Values as = read(a), bs = read(b), xs = read(x);
    for (const Activation activation : kActivations) {
      const Values expected = tabulate(m * n, [&, n = n, k = k](int64_t at) {
        double sum = 0;
        for (int64_t i = 0; i < k; ++i) sum += as[at / n * k + i] * bs[i * n + at % n];
        return sum * slope_of(activation, xs[at]);
      });
      const Tensor c = blank({m, n});
      kernels::matmul(backend(), c, a, b, {.preactivation = x, .activation = activation});
      EXPECT_TRUE(holds(c, expected, sum_tolerance(k) + 8 * roundoff(dtype())));  // The product may be rounded too.
    }
  }
}

/// A GPU may compute the epilogue before it rounds the product, and the CPU does so after.
TEST_P(Kernel, AMatmulAddsItsResidualAndActivatesTheSum) {
  for (const auto [m, n, k] : {std::array<int64_t, 3>{5, 16, 8}, {3, 7, 5}, {2, 8, 0}, {128, 131, 128}, {7, 40, 300}}) {
    const Tensor a = random({m, k}, dtype(), 1 / std::sqrt(static_cast<float>(k + 1)));
    const Tensor b = random({k, n});
    const Tensor bias = random({n});
    const Tensor residual = random({m, n});
    const Values as = read(a), bs = read(b), biases = read(bias), residuals = read(residual);
    const Values product = tabulate(m * n, [&, n = n, k = k](int64_t at) {
      double sum = biases[at % n];
      for (int64_t i = 0; i < k; ++i) sum += as[at / n * k + i] * bs[i * n + at % n];
      return sum;
    });
    const Values added = tabulate(m * n, [&, n = n](int64_t at) { return biases[at % n]; });
    const Values unbiased = tabulate(m * n, [&](int64_t at) { return product[at] - added[at]; });
    const double tolerance = sum_tolerance(k) + 8 * roundoff(dtype());  // One more rounding, of a number below 8.
    const Tensor sum = blank({m, n});
    kernels::matmul(backend(), sum, a, b, {.bias = bias, .residual = residual});
    EXPECT_TRUE(holds(sum, tabulate(m * n, [&](int64_t at) { return product[at] + residuals[at]; }), tolerance));
    for (const Activation activation : kActivations) {
      const Tensor c = blank({m, n});
      const Tensor y = blank({m, n});
      kernels::matmul(backend(), c, a, b, {.bias = bias, .activated = y, .activation = activation});
      EXPECT_TRUE(holds_product(c, unbiased, added, sum_tolerance(k)));
      EXPECT_TRUE(
          holds(y, tabulate(m * n, [&](int64_t at) { return activation_of(activation, product[at]); }), tolerance));
    }
  }
}

TEST_P(Kernel, ActivationsSaturateAndPassNaN) {
  const Tensor x = tensor({-6e4, -40, 0, 40, 6e4, kNaN}, {6}, dtype());
  for (const Activation activation : kActivations) {
    const Tensor y = blank({6});
    kernels::activate(backend(), y, x, activation);
    EXPECT_TRUE(equals(y, {0, 0, 0, 40, 6e4, kNaN}));
    kernels::activate_backward(backend(), y, tensor(Values(6, 1), {6}, dtype()), x, activation);
    EXPECT_TRUE(holds(y.slice(0, 5), {0, 0, activation == Activation::kRelu ? 0 : 0.5, 1, 1}, kTolerance));
  }
}

TEST_P(Kernel, AnElementwiseResultDoesNotDependOnItsPosition) {
  constexpr int64_t kCount = 150;
  const Tensor x = random({kCount});
  const Tensor dy = random({kCount});
  const Values start = read(random({kCount}));
  const auto in_pieces = [&](int64_t piece) {
    Tensor y = tensor(start, {kCount}, dtype());
    for (int64_t first = 0; first < kCount; first += piece) {
      const auto part = [&](const Tensor& whole) { return whole.slice(first, std::min(piece, kCount - first)); };
      kernels::scale(backend(), {part(y), kernels::Write::kAdd}, part(x), 1.0f / 3);
      for (const Activation activation : {Activation::kGelu, Activation::kGeluTanh}) {
        kernels::activate(backend(), part(y), part(y), activation);
        kernels::activate_backward(backend(), {part(y), kernels::Write::kAdd}, part(dy), part(x), activation);
      }
    }
    return y;
  };
  const Values whole = read(in_pieces(kCount));
  for (const int64_t piece : {7, 37}) EXPECT_TRUE(equals(in_pieces(piece), whole));
}

TEST_F(Fp32Kernel, KernelsRunInOrderOnAnotherStream) {
  const Tensor y = blank({100});
  Stream& compute = backend().device().compute();
  const auto stream = backend().device().make_stream();
  stream->follow(compute);
  kernels::fill({backend(), *stream}, y, 2);
  kernels::scale({backend(), *stream}, {y, kernels::Write::kAdd}, y, 3);
  compute.follow(*stream);
  EXPECT_TRUE(equals(y, Values(100, 8)));
}

}  // namespace
}  // namespace fsdp::test
