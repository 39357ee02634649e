#include "kernels/causal_conv1d/causal_conv1d.h"

#include <cmath>

#include "kernels/cpu/backend.h"
#include "tests/kernels/documents.h"

namespace fsdp::test {
namespace {

/// A result is below 32, and has a few roundings of up to 1e-6 on its way.
constexpr double kConv1dTolerance = 8e-6;

/// The convolution by its definition, in fp64. SiLU's slope is a central difference.
struct Convolved {
  Convolved(const Values& x, const Values& weight, const Values& dy, int64_t taps, const TokenLayout& tokens)
      : y(x.size()), dx(x.size()), dweight(weight.size()) {
    const auto silu = [](double z) { return z / (1 + std::exp(-z)); };
    const int64_t channels = std::ssize(weight) / taps;
    const std::vector<int32_t> positions = tokens.positions();
    for (int64_t at = 0; at < std::ssize(x); ++at) {
      const int64_t lags = std::min<int64_t>(taps, positions[at / channels] + 1),
                    last = at % channels * taps + taps - 1;
      double sum = 0;
      for (int64_t lag = 0; lag < lags; ++lag) sum += weight[last - lag] * x[at - lag * channels];
      y[at] = silu(sum);
      const double dsum = dy[at] * (silu(sum + 1e-5) - silu(sum - 1e-5)) / 2e-5;
      for (int64_t lag = 0; lag < lags; ++lag) {
        dx[at - lag * channels] += dsum * weight[last - lag];
        dweight[last - lag] += dsum * x[at - lag * channels];
      }
    }
  }

  Values y, dx, dweight;
};

struct Conv1dCase {
  TokenLayout tokens;
  int64_t channels, taps;
};

TEST_P(Kernel, CausalConv1dAndItsGradientsStayWithinDocuments) {
  for (const auto& [tokens, channels, taps] : {Conv1dCase{TokenLayout::rows(0, 3), 5, 4},
                                               {TokenLayout::rows(2, 2), 531, 4},
                                               {TokenLayout::rows(2, 65), 3, 1},
                                               {TokenLayout::rows(3, 70), 19, 8},
                                               {TokenLayout::packed({1, 2, 60, 1, 2, 64, 5}), 21, 4}}) {
    for (const kernels::Write write : kWrites) {
      const DType weight_dtype = write == kernels::Write::kAdd ? kFp32 : dtype();
      const Tensor x = random(tokens.shape(channels)), dy = random(x.shape()), y = blank(x.shape());
      const Tensor weight = random({channels, 1, taps}, weight_dtype, 0.5F), positions = tokens.given_positions(*this);
      const Convolved expected(read(x), read(weight), read(dy), taps, tokens);
      kernels::causal_conv1d(backend(), y, x, weight, positions);
      EXPECT_TRUE(holds(y, expected.y, kConv1dTolerance));

      const Result dx = result(x.shape(), dtype(), write), dweight = result(weight.shape(), weight_dtype, write);
      if (write == kernels::Write::kAdd) {
        kernels::causal_conv1d_backward(backend(), dx, {}, dy, x, weight, positions);
        kernels::causal_conv1d_backward(backend(), {}, dweight, dy, x, weight, positions);
      } else {
        kernels::causal_conv1d_backward(backend(), dx, dweight, dy, x, weight, positions);
      }
      EXPECT_TRUE(holds(dx, expected.dx, kConv1dTolerance));
      EXPECT_TRUE(holds(dweight, expected.dweight, 4 * kConv1dTolerance));  // It sums up to 210 terms.
    }
  }
}

TEST_P(Kernel, CausalConv1dInPiecesGivesTheBitsOfOnePass) {
  for (const int64_t taps : {1, 4, 8}) {
    const Tensor x = random({2, 72, 19}), weight = random({19, 1, taps}), whole = blank(x.shape());
    kernels::causal_conv1d(backend(), whole, x, weight);
    const Shape kept = x.shape().with(1, taps - 1);
    kernels::Conv1dHistory history{tensor(Values(kept.numel()), kept, dtype()), blank(kept)};
    int64_t first = 0;
    for (const int64_t count : {2, 1, 0, 65, 1, 3}) {
      const Tensor y = blank(x.shape().with(1, count));
      kernels::causal_conv1d(backend(), y, select_tokens(*this, x, first, count), weight, {}, history);
      EXPECT_TRUE(equals(y, select_tokens(read(whole), x.shape(), first, count))) << "from token " << first;
      std::swap(history.before, history.after);
      first += count;
    }
  }
}

TEST(CpuCausalConv1d, GivesTheSameBitsOnAnyNumberOfThreads) {
  std::vector<std::vector<Values>> results;
  for (const int threads : {1, 3}) {
    Workbench bench(make_cpu_backend(threads), {});
    const Tensor x = bench.random({2, 20, 1100}), weight = bench.random({1100, 1, 4});
    const Tensor y = bench.blank(x.shape()), dx = bench.blank(x.shape()), dweight = bench.blank(weight.shape());
    kernels::causal_conv1d(bench.backend(), y, x, weight);
    kernels::causal_conv1d_backward(bench.backend(), dx, dweight, y, x, weight);
    results.push_back({bench.read(y), bench.read(dx), bench.read(dweight)});
  }
  EXPECT_EQ(results[0], results[1]);
}

TEST_F(Fp32Kernel, CausalConv1dRefusesWeightsThatDoNotFit) {
  const Tensor x = random({1, 3, 5});
  const auto with = [&](const Shape& shape) {
    return [&, shape] { kernels::causal_conv1d(backend(), x, x, random(shape)); };
  };
  EXPECT_TRUE(fails_with(with({5, 4}), {"[channels, 1, taps]"}));
  EXPECT_TRUE(fails_with(with({5, 1, 9}), {"1 to 8 taps", "not 9"}));
}

}  // namespace
}  // namespace fsdp::test
