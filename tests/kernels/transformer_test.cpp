#include <cmath>
#include <complex>
#include <numbers>

#include "tests/kernels/workbench.h"

namespace fsdp::test {
namespace {

constexpr float kRmsEpsilon = 1e-3f;
/// Results are below 16, and a handful of fp32 roundings of up to 5e-7 lie on the way to each.
constexpr double kRowTolerance = 4e-6;

Values row_of(const Values& matrix, int64_t row, int64_t columns) {
  return {matrix.begin() + row * columns, matrix.begin() + (row + 1) * columns};
}

double inverse_rms_of(const Values& row) {
  return 1 / std::sqrt(dot(row, row) / static_cast<double>(row.size()) + kRmsEpsilon);
}

Values rms_norm_of(const Values& row, const Values& weight) {
  const double factor = inverse_rms_of(row);
  return tabulate(std::ssize(row), [&](int64_t i) { return row[i] * factor * weight[i]; });
}

void append(Values& to, const Values& more) { to.insert(to.end(), more.begin(), more.end()); }

TEST_P(Kernel, RmsNormScalesEachRow) {
  for (const Shape& shape :
       {Shape{0, 5}, Shape{3, 1}, Shape{2, 3, 13}, Shape{70, 24}, Shape{2, 1100}, Shape{1, 8200}}) {
    const Tensor x = random(shape);
    const Tensor weight = random({shape.columns()});
    const Tensor y = blank(shape);
    const Tensor inverse_rms = blank({shape.rows()}, kFp32);
    kernels::rms_norm(backend(), y, inverse_rms, x, weight, kRmsEpsilon);
    const Values xs = read(x), weights = read(weight);
    Values ys, factors;
    for (int64_t row = 0; row < shape.rows(); ++row) {
      append(ys, rms_norm_of(row_of(xs, row, shape.columns()), weights));
      factors.push_back(inverse_rms_of(row_of(xs, row, shape.columns())));
    }
    EXPECT_TRUE(holds(y, ys, kRowTolerance));
    EXPECT_TRUE(holds(inverse_rms, factors, kRowTolerance));
  }
}

TEST_F(Fp32Kernel, RmsNormOfRowsWithoutColumnsHasZeroStatistics) {
  const Tensor inverse_rms = blank({3});
  kernels::rms_norm(backend(), blank({3, 0}), inverse_rms, blank({3, 0}), blank({0}), kRmsEpsilon);
  EXPECT_TRUE(equals(inverse_rms, Values(3, 0)));
}

TEST_P(Kernel, RmsNormGradientsMatchFiniteDifferences) {
  for (const Shape& shape : {Shape{0, 5}, Shape{3, 2}, Shape{2, 3, 13}, Shape{70, 24}, Shape{1, 1100}}) {
    const int64_t columns = shape.columns();
    const Tensor x = random(shape);
    const Tensor weight = random({columns});
    const Tensor dy = random(shape);
    const Values xs = read(x), weights = read(weight), dys = read(dy);
    Values factors, dxs, dweights(columns);
    for (int64_t row = 0; row < shape.rows(); ++row) {
      const Values in = row_of(xs, row, columns), grad = row_of(dys, row, columns);
      factors.push_back(inverse_rms_of(in));
      append(dxs, numeric_gradient(in, [&](const Values& at) { return dot(grad, rms_norm_of(at, weights)); }));
      const Values terms = rms_norm_of(in, grad);  // The loss is linear in the weight.
      for (int64_t i = 0; i < columns; ++i) dweights[i] += terms[i];
    }
    const Tensor inverse_rms = tensor(factors, {shape.rows()}, kFp32);

    // Each bit of `wanted` asks for one gradient.
    for (const int wanted : {3, 2, 1, 0}) {
      for (const auto write : kWrites) {
        const Result dx = (wanted & 1) != 0 ? result(shape, dtype(), write) : Result{};
        const Result dweight = (wanted & 2) != 0 ? result({columns}, wanted == 3 ? kFp32 : dtype(), write) : Result{};
        kernels::rms_norm_backward(backend(), dx, dweight, dy, x, inverse_rms, weight);
        const double sum_tolerance = 4 * roundoff(kFp32) * static_cast<double>(shape.rows() + 8);
        EXPECT_TRUE(dx.tensor.defined() ? holds(dx, dxs, kRowTolerance) : testing::AssertionSuccess());
        EXPECT_TRUE(dweight.tensor.defined() ? holds(dweight, dweights, sum_tolerance) : testing::AssertionSuccess());
      }
    }
  }
}

double gate_of(Gate function, double x) {
  switch (function) {
    case Gate::kSilu: return x / (1 + std::exp(-x));
    case Gate::kGelu: return x * std::erfc(-x / std::numbers::sqrt2) / 2;
    case Gate::kGeluTanh: return x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))) / 2;
    case Gate::kSigmoid: break;
  }
  return 1 / (1 + std::exp(-x));
}

/// Joins each row of `left` to that of `right`.
Values side_by_side(const Values& left, const Values& right, const Shape& shape) {
  Values joined;
  for (int64_t row = 0; row < shape.rows(); ++row) {
    append(joined, row_of(left, row, shape.columns()));
    append(joined, row_of(right, row, shape.columns()));
  }
  return joined;
}

TEST_P(Kernel, GatedLinearUnitsAndTheirGradientsMatchTheDefinitionApartAndPacked) {
  for (const Gate function : {Gate::kSilu, Gate::kGelu, Gate::kGeluTanh, Gate::kSigmoid}) {
    for (const Shape& shape : {Shape{0, 3}, Shape{1}, Shape{3, 37}, Shape{2, 1027}}) {
      const kernels::GateAndUp x{random(shape), random(shape)}, dx{blank(shape), blank(shape)};
      const Tensor y = blank(shape), dy = random(shape);
      kernels::glu(backend(), y, x, function);
      kernels::glu_backward(backend(), dx, dy, x, function);
      const Values gates = read(x.gate), ups = read(x.up), dys = read(dy);
      const auto value = [&](int64_t i, double step = 0) { return gate_of(function, gates[i] + step); };
      const auto slope = [&](int64_t i) { return (value(i, 1e-5) - value(i, -1e-5)) / 2e-5; };
      const int64_t count = shape.numel();
      EXPECT_TRUE(holds(y, tabulate(count, [&](int64_t i) { return value(i) * ups[i]; }), kRowTolerance));
      EXPECT_TRUE(holds(dx.up, tabulate(count, [&](int64_t i) { return value(i) * dys[i]; }), kRowTolerance));
      EXPECT_TRUE(
          holds(dx.gate, tabulate(count, [&](int64_t i) { return slope(i) * ups[i] * dys[i]; }), kRowTolerance));

      const Tensor packed = tensor(side_by_side(gates, ups, shape), shape.with(-1, 2 * shape.columns()), dtype());
      const Tensor again = blank(shape), dpacked = blank(packed.shape());
      kernels::glu(backend(), again, {packed}, function);
      kernels::glu_backward(backend(), {dpacked}, dy, {packed}, function);
      EXPECT_TRUE(equals(again, read(y)));
      EXPECT_TRUE(equals(dpacked, side_by_side(read(dx.gate), read(dx.up), shape)));
    }
  }
}

TEST_F(Fp32Kernel, SwigluSurvivesGatesThatWouldOverflowAnExponentialAndPassesNaNOn) {
  const Tensor gate = tensor({-1000, 1000, kNaN}, {3}, kFp32);
  const Tensor ones = tensor({1, 1, 1}, {3}, kFp32);
  const Tensor y = random({3}), dgate = random({3});
  kernels::glu(backend(), y, {gate, ones}, Gate::kSilu);
  kernels::glu_backward(backend(), {dgate, blank({3})}, ones, {gate, ones}, Gate::kSilu);
  EXPECT_TRUE(equals(y, {0, 1000, kNaN}));
  EXPECT_TRUE(equals(dgate, {0, 1, kNaN}));
}

struct Rope {
  /// Each pair of a head is a complex number, and is multiplied by its position's.
  Values turn(Values x, const Values& angles) const {
    for (int64_t head = 0; head < batch * length * heads; ++head) {
      double* row = &x[head * size];
      const double* turns = &angles[(by_sample ? head / heads : head / heads % length) * rotated];
      for (int64_t i = 0, j = rotated / 2; j < rotated; ++i, ++j) {
        const auto turned = std::complex(row[i], row[j]) * std::complex(turns[i], turns[j]);
        row[i] = turned.real();
        row[j] = turned.imag();
      }
    }
    return x;
  }

  Shape shape() const { return {batch, length, heads * size}; }
  Shape angles() const { return by_sample ? Shape{batch, length, rotated} : Shape{length, rotated}; }

  int64_t batch, length, heads, size;
  int64_t rotated = size;
  bool by_sample = false;
};

TEST_P(Kernel, RopeTurnsAllOrPartOfEachHeadByItsPositionsAngles) {
  for (const Rope& rope : {Rope{1, 1, 1, 2},
                           {2, 5, 6, 6},
                           {2, 33, 2, 32},
                           {1, 3, 1, 74},
                           {2, 5, 3, 7, 4},
                           {3, 2, 2, 40, 18, true},
                           {0, 3, 2, 4},
                           {2, 0, 2, 4}}) {
    const Tensor x = random(rope.shape());
    const Tensor angles = random(rope.angles(), kFp32, 0.5f);
    const Tensor y = blank(rope.shape());
    kernels::rope(backend(), y, x, angles, rope.size);
    EXPECT_TRUE(holds(y, rope.turn(read(x), read(angles)), kRowTolerance));
  }
}

TEST_P(Kernel, RopeGradientsMatchFiniteDifferences) {
  for (const Rope& rope : {Rope{2, 3, 4, 6}, {1, 2, 2, 32}, {2, 2, 2, 7, 4, true}, {0, 3, 2, 4}}) {
    const Tensor dy = random(rope.shape());
    const Tensor angles = random(rope.angles(), kFp32, 0.5f);
    const Tensor dx = blank(rope.shape());
    kernels::rope_backward(backend(), dx, dy, angles, rope.size);
    const Values weights = read(dy), turns = read(angles);
    const auto loss = [&](const Values& at) { return dot(weights, rope.turn(at, turns)); };
    EXPECT_TRUE(holds(dx, numeric_gradient(Values(dx.numel()), loss), kRowTolerance));
  }
}

}  // namespace
}  // namespace fsdp::test
