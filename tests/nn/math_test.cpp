// Each function is compared with a plain loop in fp64, and its gradients with that loop's central differences.
#include "fsdp/nn/math.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "nn/writable.h"
#include "tests/nn/scenario.h"
#include "tests/support/expect.h"

namespace fsdp::test::math {
namespace {

using nn::Variable;
using Index = std::vector<int64_t>;
using Floats = std::vector<float>;
using Ints = std::vector<int32_t>;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// The relative error of one rounding, or for fp32 of a few.
constexpr std::array<std::pair<DType, double>, 3> kRoundoffs{{{kFp32, 1e-6}, {kBf16, 0x1p-8}, {kFp16, 0x1p-11}}};

struct Exact {
  /// The index may have more dimensions, and is ignored along those that broadcast.
  double operator[](const Index& index) const {
    int64_t offset = 0;
    for (int dim = 0; dim < shape.dims(); ++dim) {
      offset = offset * shape[dim] + (shape[dim] == 1 ? 0 : index[index.size() - shape.dims() + dim]);
    }
    return values[offset];
  }

  std::vector<double> line(Index index, int dim) const {
    std::vector<double> elements;
    for (index[dim] = 0; index[dim] < shape[dim]; ++index[dim]) elements.push_back((*this)[index]);
    return elements;
  }

  Shape shape;
  std::vector<double> values;
};

using Exacts = std::vector<Exact>;
using Variables = std::vector<Variable>;
/// The element of the result at an index.
using Oracle = std::function<double(const Exacts&, Index)>;

std::vector<double> tabulate(const Shape& shape, const Exacts& inputs, const Oracle& oracle) {
  std::vector<double> values(shape.numel());
  for (int64_t flat = 0; flat < shape.numel(); ++flat) {
    Index index(shape.dims());
    for (int64_t rest = flat, dim = shape.dims() - 1; dim >= 0; rest /= shape.extents()[dim--]) {
      index[dim] = rest % shape.extents()[dim];
    }
    values[flat] = oracle(inputs, index);
  }
  return values;
}

double total(const std::vector<double>& terms) { return std::accumulate(terms.begin(), terms.end(), 0.0); }

double log_sum_exp(std::vector<double> terms) {
  for (double& term : terms) term = std::exp(term);
  return std::log(total(terms));
}

class Math : public testing::Test {
 protected:
  int64_t below(int64_t bound) { return static_cast<int64_t>(random_() % bound); }

  /// One shape in eight has no elements.
  Shape random_shape(int64_t least_dims = 1) {
    Index extents(least_dims + below(4 - least_dims));
    for (int64_t& extent : extents) extent = 1 + below(4);
    if (!extents.empty() && below(8) == 0) extents[0] = 0;
    return Shape(extents);
  }

  /// A shape that broadcasts to `whole`.
  Shape thinned(const Shape& whole) {
    const auto end = whole.extents().last(whole.dims() - below(3) / 2 * below(whole.dims() + 1));
    Index extents(end.begin(), end.end());
    for (int64_t& extent : extents) extent = below(3) == 0 ? 1 : extent;
    return Shape(extents);
  }

  /// Different odd multiples of 1/32, which every dtype holds, and which lie at no kink or step of a function.
  Exact random_exact(const Shape& shape) {
    std::vector<double> values(128);
    for (size_t i = 0; i < values.size(); ++i) values[i] = (2 * static_cast<double>(i) - 127) / 32;
    std::ranges::shuffle(values, random_);
    values.resize(shape.numel());
    return {shape, values};
  }

  Variable upload(const Exact& x, DType dtype = kFp32) {
    return nn::cast({context, Floats(x.values.begin(), x.values.end()), x.shape}, dtype);
  }
  Variable floats(const Floats& values) { return {context, values, {std::ssize(values)}}; }
  Variable ints(const Ints& values) { return {context, values, {std::ssize(values)}}; }

  /// Calls `function` twice, so that backward both overwrites and adds to each gradient. The dtypes take turns.
  void check(const std::vector<Shape>& shapes, const Shape& result,
             const std::function<Variable(const Variables&)>& function, const Oracle& oracle) {
    const auto [dtype, roundoff] = kRoundoffs[checks_++ % 3];
    Exacts exact;
    Variables inputs;
    std::string trace(to_string(dtype));
    for (const Shape& shape : shapes) {
      inputs.push_back(Variable::leaf(upload(exact.emplace_back(random_exact(shape)), dtype)));
      trace += " " + to_string(shape);
    }
    SCOPED_TRACE(trace);
    const Variable y = function(inputs);
    ASSERT_EQ(to_string(y.shape()), to_string(result));
    EXPECT_EQ(y.dtype(), dtype);
    EXPECT_TRUE(all_close(y.to_vector(), tabulate(result, exact, oracle), roundoff, 1e-6));

    const Exact dy = random_exact(result);
    nn::sum((nn::cast(y, kFp32) + nn::cast(function(inputs), kFp32)) * upload(dy)).backward(0.5F);
    for (size_t i = 0; i < inputs.size(); ++i) {
      constexpr double kStep = 1e-6;
      std::vector<double> slopes;
      double scale = 4;  // Terms of the size of dy may cancel, and leave their roundings.
      for (double& value : exact[i].values) {
        const auto loss_at = [&](double moved) {
          const double before = std::exchange(value, moved);
          const std::vector<double> outputs = tabulate(result, exact, oracle);
          value = before;
          return std::inner_product(outputs.begin(), outputs.end(), dy.values.begin(), 0.0);
        };
        slopes.push_back((loss_at(value + kStep) - loss_at(value - kStep)) / (2 * kStep));
        scale = std::max(scale, std::abs(slopes.back()));
      }
      EXPECT_TRUE(all_close(inputs[i].grad().to_vector(), slopes, 0, 2 * roundoff * scale)) << "gradient " << i;
    }
  }

  std::unique_ptr<Backend> backend = open_backend();
  nn::Context context{*backend};

 private:
  std::mt19937_64 random_{1};
  int checks_ = 0;
};

TEST_F(Math, UnaryFunctionsAndTheirGradientsMatchFp64) {
  struct Case {
    const char* name;
    Variable (*function)(const Variable&);
    double (*exact)(double);
    bool positive = false;
  };
  const std::vector<Case> cases{
      {"negation", nn::operator-, [](double x) { return -x; }},
      {"abs", nn::abs, ::fabs},
      {"square", nn::square, [](double x) { return x * x; }},
      {"sqrt", nn::sqrt, ::sqrt, true},
      {"rsqrt", nn::rsqrt, [](double x) { return 1 / std::sqrt(x); }, true},
      {"exp", nn::exp, ::exp},
      {"expm1", nn::expm1, ::expm1},
      {"log", nn::log, ::log, true},
      {"log1p", nn::log1p, ::log1p, true},
      {"sin", nn::sin, ::sin},
      {"cos", nn::cos, ::cos},
      {"tanh", nn::tanh, ::tanh},
      {"sigmoid", nn::sigmoid, [](double x) { return 1 / (1 + std::exp(-x)); }},
      {"log_sigmoid", nn::log_sigmoid, [](double x) { return -std::log1p(std::exp(-x)); }},
      {"silu", nn::silu, [](double x) { return x / (1 + std::exp(-x)); }},
      {"softplus", nn::softplus, [](double x) { return std::log1p(std::exp(x)); }},
      {"sign", nn::sign, [](double x) { return std::copysign(1.0, x); }},
      {"floor", nn::floor, ::floor},
      {"round", nn::round, ::rint},
      {"clone", nn::clone, [](double x) { return x; }},
      {"x - 2", [](const Variable& x) { return x - 2; }, [](double x) { return x - 2; }},
      {"2 - x", [](const Variable& x) { return 2 - x; }, [](double x) { return 2 - x; }},
      {"2 / x", [](const Variable& x) { return 2 / x; }, [](double x) { return 2 / x; }},
      {"x / 3", [](const Variable& x) { return x / 3; }, [](double x) { return x / 3; }},
      {"3 * x", [](const Variable& x) { return 3 * x; }, [](double x) { return 3 * x; }},
      {"x ^ 3", [](const Variable& x) { return nn::pow(x, 3); }, [](double x) { return x * x * x; }},
      {"x ^ -0.5", [](const Variable& x) { return nn::pow(x, -0.5); }, [](double x) { return 1 / std::sqrt(x); }, true},
      {"2 ^ x", [](const Variable& x) { return nn::pow(2, x); }, ::exp2},
      {"clamp", [](const Variable& x) { return nn::clamp(x, -1, 2); },
       [](double x) { return std::clamp(x, -1., 2.); }}};
  for (const Case& each : cases) {
    SCOPED_TRACE(each.name);
    for (int dtype = 0; dtype < 3; ++dtype) {
      check(
          {{3, 7}}, {3, 7}, [&](const Variables& x) { return each.function(each.positive ? nn::abs(x[0]) : x[0]); },
          [&](const Exacts& x, const Index& at) { return each.exact(each.positive ? std::abs(x[0][at]) : x[0][at]); });
    }
  }
}

TEST_F(Math, BinaryFunctionsBroadcastAndSumTheirGradients) {
  using nn::Operand;
  struct Case {
    const char* name;
    Variable (*function)(const Operand&, const Operand&);
    double (*exact)(double, double);
  };
  const std::vector<Case> cases{
      {"+", nn::operator+, [](double a, double b) { return a + b; }},
      {"-", nn::operator-, [](double a, double b) { return a - b; }},
      {"*", nn::operator*, [](double a, double b) { return a * b; }},
      {"/", nn::operator/, [](double a, double b) { return a / b; }},
      {"maximum", nn::maximum, ::fmax},
      {"minimum", nn::minimum, ::fmin},
      {"pow", [](const Operand& a, const Operand& b) { return nn::pow(nn::abs(a.variable), b * 0.25); },
       [](double a, double b) { return std::pow(std::abs(a), b / 4); }},
      {"where", [](const Operand& a, const Operand& b) { return nn::where((a > 0) & ~(b >= 1), a, b); },
       [](double a, double b) { return a > 0 && b < 1 ? a : b; }}};
  for (const Case& each : cases) {
    SCOPED_TRACE(each.name);
    for (int trial = 0; trial < 15; ++trial) {
      const Shape whole = random_shape(0);
      const Shape a = thinned(whole);
      const Shape b = thinned(whole);
      Index result(std::max(a.dims(), b.dims()), 1);
      for (const Shape& shape : {a, b}) {
        for (int back = 1; back <= shape.dims(); ++back) {
          if (shape[-back] != 1) result[result.size() - back] = shape[-back];
        }
      }
      check(
          {a, b}, Shape(result), [&](const Variables& x) { return each.function(x[0], x[1]); },
          [&](const Exacts& x, const Index& at) { return each.exact(x[0][at], x[1][at]); });
    }
  }
}

TEST_F(Math, ReductionsAndSoftmaxMatchFp64AlongEveryDimension) {
  for (int trial = 0; trial < 12; ++trial) {
    const Shape shape = random_shape();
    const int dim = static_cast<int>(below(shape.dims()));
    const int from_end = dim - shape.dims();
    const Shape kept = shape.with(dim, 1);
    const auto count = static_cast<double>(std::max<int64_t>(shape[dim], 1));
    const auto log_p = [&](const Exacts& x, const Index& at) { return x[0][at] - log_sum_exp(x[0].line(at, dim)); };
    SCOPED_TRACE(dim);
    check(
        {shape}, kept, [&](const Variables& x) { return nn::sum(x[0], from_end, true); },
        [&](const Exacts& x, const Index& at) { return total(x[0].line(at, dim)); });
    check(
        {shape}, kept, [&](const Variables& x) { return nn::unsqueeze(nn::mean(x[0], dim), dim); },
        [&](const Exacts& x, const Index& at) { return total(x[0].line(at, dim)) / count; });
    check(
        {shape}, {}, [&](const Variables& x) { return nn::mean(x[0]); },
        [&](const Exacts& x, const Index&) { return total(x[0].values) / std::max<double>(shape.numel(), 1); });
    check(
        {shape}, shape, [&](const Variables& x) { return nn::log_softmax(x[0], dim); }, log_p);
    check(
        {shape}, shape, [&](const Variables& x) { return nn::softmax(x[0], from_end); },
        [&](const Exacts& x, const Index& at) { return std::exp(log_p(x, at)); });
    if (shape[dim] == 0) continue;
    check(
        {shape}, kept, [&](const Variables& x) { return nn::logsumexp(x[0], dim, true); },
        [&](const Exacts& x, const Index& at) { return log_sum_exp(x[0].line(at, dim)); });
    const int64_t k = 1 + below(shape[dim]);
    const bool largest = below(2) == 0;
    check(
        {shape}, shape.with(dim, k), [&](const Variables& x) { return nn::topk(x[0], k, dim, largest).values; },
        [&](const Exacts& x, const Index& at) {
          std::vector<double> line = x[0].line(at, dim);
          std::ranges::sort(line);
          return line[largest ? line.size() - 1 - at[dim] : at[dim]];
        });
  }
}

TEST_F(Math, RearrangingMovesElementsAndTheirGradients) {
  for (int trial = 0; trial < 12; ++trial) {
    const Shape shape = random_shape();
    const int dim = static_cast<int>(below(shape.dims()));
    SCOPED_TRACE(dim);
    check(
        {shape}, shape.with(dim, shape[0]).with(0, shape[dim]),
        [&](const Variables& x) { return nn::transpose(x[0], 0, dim); },
        [&](const Exacts& x, Index at) { return std::swap(at[0], at[dim]), x[0][at]; });
    const int64_t first = below(shape[dim] + 1) / 2;
    const int64_t count = shape[dim] - first - below(shape[dim] - first + 1) / 2;
    check(
        {shape}, shape.with(dim, count), [&](const Variables& x) { return nn::slice(x[0], first, count, dim); },
        [&](const Exacts& x, Index at) { return at[dim] += first, x[0][at]; });
    check(
        {shape.with(dim, 2), shape}, shape.with(dim, shape[dim] + 4),
        [&](const Variables& x) {
          return nn::concatenate({x[0], x[1], x[0]}, dim);
        },
        [&](const Exacts& x, Index at) {
          at[dim] = (at[dim] % (shape[dim] + 2) + shape[dim]) % (shape[dim] + 2);
          return at[dim] < shape[dim] ? x[1][at] : (at[dim] -= shape[dim], x[0][at]);
        });
    check(
        {thinned(shape)}, shape, [&](const Variables& x) { return nn::expand(x[0], shape); },
        [&](const Exacts& x, const Index& at) { return x[0][at]; });
    Exact index{shape.with(dim, shape[dim] == 0 ? 0 : 1 + below(6))};
    while (std::ssize(index.values) < index.shape.numel())
      index.values.push_back(static_cast<double>(below(shape[dim])));
    check(
        {shape}, index.shape, [&](const Variables& x) { return nn::gather(x[0], dim, upload(index, DType::kInt32)); },
        [&](const Exacts& x, const Index& at) { return x[0].line(at, dim)[static_cast<size_t>(index[at])]; });
  }
  check(
      {{2, 3, 2, 4}}, {2, 4, 2, 3},
      [](const Variables& x) {
        return nn::permute(x[0], {2, -1, 0, 1});
      },
      [](const Exacts& x, const Index& at) {
        return x[0][{at[2], at[3], at[0], at[1]}];
      });
  check(
      {{1, 3, 1, 2}}, {2, 2, 3, 4, 2},
      [](const Variables& x) {
        return nn::expand(x[0], {2, 2, 3, 4, 2});
      },
      [](const Exacts& x, const Index& at) { return x[0][at]; });
}

TEST_F(Math, MatmulBroadcastsBatchesAndTakesVectors) {
  const std::vector<std::array<Shape, 3>> cases{{{{3, 4}, {4, 2}, {3, 2}}},
                                                {{{2, 3, 4}, {4, 5}, {2, 3, 5}}},
                                                {{{3, 4}, {2, 4, 5}, {2, 3, 5}}},
                                                {{{2, 3, 4}, {2, 4, 5}, {2, 3, 5}}},
                                                {{{2, 1, 3, 4}, {3, 4, 2}, {2, 3, 3, 2}}},
                                                {{{0, 3, 4}, {1, 4, 5}, {0, 3, 5}}},
                                                {{{2, 3, 0}, {2, 0, 5}, {2, 3, 5}}}};
  const auto product = [](const Variables& x) { return nn::matmul(x[0], x[1]); };
  const auto exact = [](const Exacts& x, const Index& at) {
    const std::vector<double> row = x[0].line(Index(at.end() - x[0].shape.dims(), at.end()), x[0].shape.dims() - 1);
    const std::vector<double> column = x[1].line(Index(at.end() - x[1].shape.dims(), at.end()), x[1].shape.dims() - 2);
    return std::inner_product(row.begin(), row.end(), column.begin(), 0.0);
  };
  for (const auto& [a, b, result] : cases) {
    for (int dtype = 0; dtype < 3; ++dtype) check({a, b}, result, product, exact);
  }
  const Variable v = floats({1, 2});
  const Variable batch = nn::reshape(floats({1, 2, 3, 4}), {1, 2, 2});
  EXPECT_EQ(nn::matmul(v, v).shape(), Shape());
  EXPECT_EQ(nn::matmul(v, batch).to_vector(), (Floats{7, 10}));
  EXPECT_EQ(nn::matmul(batch, v).to_vector(), (Floats{5, 11}));
}

TEST_F(Math, DTypesFollowTheFloatingOperandsAndAutocast) {
  const Variable wide = nn::reshape(floats({1, 2, 3, 4}), {1, 2, 2});
  const Variable half = nn::cast(wide, kBf16);
  const auto dtypes = [](const Variables& results) {
    std::vector<DType> each;
    for (const Variable& result : results) each.push_back(result.dtype());
    return each;
  };
  const auto precise = [&] {
    return dtypes(
        {nn::exp(half), nn::log(half), nn::pow(half, 3), nn::sum(half, 1), nn::mean(half), nn::softmax(half, 1)});
  };
  EXPECT_EQ(dtypes({half * 2.5, half * (wide > 1), ints({1, 2}) - half}), std::vector(3, kBf16));
  EXPECT_EQ(dtypes({half * wide, half - nn::cast(wide, kFp16), 1 - (wide > 1), nn::sum(half > 1)}),
            std::vector(4, kFp32));
  EXPECT_EQ(precise(), std::vector(6, kBf16));
  const nn::Autocast autocast(context, kBf16);
  EXPECT_EQ(precise(), std::vector(6, kFp32));
  EXPECT_EQ(dtypes({nn::matmul(wide, wide), nn::matmul(wide, half), nn::tanh(half)}), std::vector(3, kBf16));
}

TEST_F(Math, Int32IsComparedChosenAndMovedWithoutRounding) {
  const Ints values{16'777'216, 16'777'217, -1, 2'147'483'647, -2'147'483'647, 0x7fa00001};
  const Variable x = ints(values);
  EXPECT_EQ(nn::eq(x, 16'777'217).to_int_vector(), (Ints{0, 1, 0, 0, 0, 0}));
  EXPECT_EQ((x < nn::slice(x, 1, 1)).to_int_vector(), (Ints{1, 0, 1, 0, 1, 0}));
  EXPECT_EQ(((x <= -0.5) | nn::ne(x, x)).to_int_vector(), (Ints{0, 0, 1, 0, 1, 0}));
  EXPECT_EQ(nn::clamp(x, 0, 16'777'217).to_int_vector(), (Ints{16'777'216, 16'777'217, 0, 16'777'217, 0, 16'777'217}));
  const Variable moved = nn::transpose(nn::reshape(nn::concatenate(x, nn::clone(x)), {2, 6}), 0, 1);
  EXPECT_EQ(nn::slice(moved, 1, 1, 1).to_int_vector(), values);
  EXPECT_EQ(nn::gather(x, 0, nn::arange(context, 6)).to_int_vector(), values);
  EXPECT_EQ(nn::full_like(ints({0}), 16'777'217).to_int_vector(), Ints{16'777'217});
  EXPECT_EQ(floats({-2.7F, 2.7F, 1e20F, -1e20F, NAN}).to_int_vector(), (Ints{-2, 2, INT32_MAX, INT32_MIN, 0}));
}

TEST_F(Math, TiesAndBoundsShareGradientsAsInPyTorch) {
  const auto gradient_of = [&](Variable (*function)(const Variable&)) {
    const Variable x = Variable::leaf(floats({0, 1, 1, 0}));
    nn::sum(function(x)).backward();
    return x.grad().to_vector();
  };
  EXPECT_EQ(gradient_of([](const Variable& x) { return nn::maximum(x, 0); }), (Floats{0.5F, 1, 1, 0.5F}));
  EXPECT_EQ(gradient_of([](const Variable& x) { return nn::clamp(x, 0, 1); }), (Floats{1, 1, 1, 1}));
  EXPECT_EQ(gradient_of([](const Variable& x) { return nn::max(x, 0).values; }), (Floats{0, 1, 0, 0}));
  EXPECT_EQ(gradient_of([](const Variable& x) { return nn::min(x, 0).values; }), (Floats{1, 0, 0, 0}));
  EXPECT_EQ(gradient_of([](const Variable& x) { return nn::pow(x, 0); }), (Floats{0, 0, 0, 0}));
  EXPECT_EQ(gradient_of([](const Variable& x) { return nn::abs(x); }), (Floats{0, 1, 1, 0}));
  EXPECT_EQ(gradient_of([](const Variable& x) { return x * nn::detach(x); }), (Floats{0, 1, 1, 0}));
}

TEST_F(Math, MaskedLogitsGetNoProbabilityAndNoGradient) {
  const Variable x = Variable::leaf(floats({1000, 5, 1000}));
  const Variable masked = nn::where(x > 10, x, -kInfinity);
  const Variable p = nn::softmax(masked, 0);
  (nn::sum(p * floats({4, 9, 0})) + nn::logsumexp(masked, 0)).backward();
  EXPECT_TRUE(all_close(p.to_vector(), std::vector{0.5, 0.0, 0.5}, 1e-6, 0));
  EXPECT_TRUE(all_close(x.grad().to_vector(), std::vector{1.5, 0.0, -0.5}, 1e-6, 0));
  EXPECT_EQ(nn::logsumexp(nn::full(context, {2}, -kInfinity), 0).item(), -kInfinity);
}

TEST_F(Math, BackwardKeepsOnlyTheOperandsThatItReads) {
  const Variable x = Variable::leaf(nn::zeros(context, {64, 64}));
  const Variable constant = nn::ones_like(x);
  const Variable loss = nn::sum(nn::sign(nn::transpose((x - 1) * constant / constant, 0, 1)), 0);
  EXPECT_EQ(context.device().pool(Use::kActivations).stats().live_bytes / value_of(x).bytes(), 2);
}

TEST_F(Math, MisuseNamesTheOperationAndTheShapes) {
  const Variable x = nn::zeros(context, {2, 3});
  EXPECT_TRUE(fails_with([&] { x + floats({1, 2}); }, {"+ cannot broadcast", "[2, 3]", "[2]"}));
  EXPECT_TRUE(fails_with([&] { x - Variable(); }, {"undefined"}));
  EXPECT_TRUE(fails_with([&] { nn::maximum(1, 2); }, {"at least one"}));
  EXPECT_TRUE(fails_with([&] { nn::where(x, 1, 2); }, {"mask of bool", "ne(x, 0)"}));
  EXPECT_TRUE(fails_with([&] { nn::softmax(x, 2); }, {"softmax", "dimension 2", "[2, 3]"}));
  EXPECT_TRUE(fails_with([&] { nn::topk(x, 4); }, {"topk", "4 element", "[2, 3]"}));
  EXPECT_TRUE(fails_with([&] { nn::matmul(x, x); }, {"matmul", "[2, 3] and [2, 3]"}));
  EXPECT_TRUE(fails_with([&] { nn::permute(x, {1, -1}); }, {"dimension 1 twice"}));
  EXPECT_TRUE(fails_with([&] { nn::slice(x, 2, 2, 1); }, {"slice", "[2, 3]"}));
  EXPECT_TRUE(fails_with([&] { nn::gather(x, 1, ints({0, 1})); }, {"gather", "unsqueeze"}));
  EXPECT_TRUE(fails_with([&] { nn::cast(x, DType::kInt64); }, {"int32 or bool"}));
}

TEST_F(Math, AssignWritesToALentTensorAndItsViews) {
  const Variable storage = nn::zeros(context, {4, 2});
  const nn::Writable loan(context, value_of(storage).slice(0, 3));
  const Variable x = nn::slice(storage, 0, 3);
  x.assign(nn::cast(floats({1, 2}), kBf16));
  const Variable before = nn::clone(x);
  nn::slice(x, 0, 1).assign(7);
  nn::slice(x, 1, 2).assign(nn::slice(x, 0, 2));
  EXPECT_EQ(storage.to_vector(), (Floats{7, 7, 7, 7, 1, 2, 0, 0}));
  EXPECT_EQ(before.to_vector(), (Floats{1, 2, 1, 2, 1, 2}));
  EXPECT_TRUE(fails_with([&] { x.assign(floats({1, 2, 3})); }, {"[3]", "[3, 2]"}));
  EXPECT_TRUE(fails_with([&] { storage.assign(0); }, {"summon_full_params"}));
}

TEST_F(Math, AssignIsRefusedWhereItWouldBeLostOrCorruptAGraph) {
  const Variable x = floats({1, 2});
  std::optional<nn::Writable> loan(std::in_place, context, value_of(x));
  EXPECT_TRUE(fails_with([&] { (x * 2).assign(0); }, {"use ="}));
  const Variable loss = nn::sum(Variable::leaf(floats({3, 4})) * x);
  EXPECT_TRUE(fails_with([&] { x.assign(0); }, {"graph", "NoGrad"}));
  loss.backward();
  x.assign(x * 3);
  loan.reset();
  EXPECT_TRUE(fails_with([&] { x.assign(0); }, {"summoned"}));
  EXPECT_EQ(x.to_vector(), (Floats{3, 6}));
}

/// Attention and a router from general arithmetic, with each parameter used more than once.
struct Composed : nn::Module {
  Variable forward(const Variable& x) const {
    const Variable h = nn::matmul(x * nn::rsqrt(nn::mean(x * x, -1, true) + 1e-3) * gain, mix);
    const Variable positions = nn::arange(x.context(), 4);
    const Variable scores = nn::matmul(h, nn::transpose(h, 1, 2));
    const Variable p = nn::softmax(nn::where(positions <= nn::unsqueeze(positions, 1), scores, -kInfinity), -1);
    const Variable best = nn::topk(nn::matmul(p, h), 2).values;
    return nn::concatenate(best, nn::slice(nn::matmul(h, nn::transpose(mix, 0, 1)), 1, 3, -1), -1) - gain * gain;
  }

  nn::Parameter gain = add_parameter("gain", {5}, Init::normal(1));
  nn::Parameter mix = add_parameter("mix", {5, 5}, Init::normal(0.5F));
};

TEST(ShardedMath, ParametersAsOperandsTrainLikeAnUnshardedCopyWithAndWithoutCheckpointing) {
  for (const int ranks : {1, 3}) {
    run_ranks(ranks, [](const Rank& rank) {
      std::vector<State> weights;
      for (const bool checkpointed : {false, true}) {
        const auto build = [&] {
          const std::array blocks{nn::make<Composed>(), nn::make<Composed>()};
          const auto net = chain(blocks[0], blocks[1]);
          const auto shard = [=](nn::JobContext& context, const nn::ShardOptions& options) {
            for (const auto& block : blocks) {
              if (checkpointed) nn::checkpoint_activations(block, context);
              nn::fully_shard(block, context, options);
            }
          };
          // Rank 1 has an empty batch.
          return Model{net.shared(), shard, [net](const Batch& batch) {
                         return nn::mean(net(batch.floats({batch.rank == 1 ? 0 : 2, 4, 5})));
                       }};
        };
        weights.push_back(train_beside_reference(rank, build, {.steps = 2, .micro_batches = 2}));
      }
      EXPECT_EQ(weights[0], weights[1]);
    });
  }
}

}  // namespace
}  // namespace fsdp::test::math
