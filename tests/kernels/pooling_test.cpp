#include <cmath>

#include "kernels/kernels.h"
#include "tests/kernels/sums.h"
#include "tests/kernels/workbench.h"

namespace fsdp::test {
namespace {

struct Pooling {
  Shape x;
  PoolWindow window;
  Shape y;

  int64_t places() const { return window.size.height * window.size.width; }

  /// Calls `body(output, place, input)` for what is not padding, each window row by row.
  void for_each_input(const std::function<void(int64_t, int64_t, int64_t)>& body) const {
    const auto& [size, stride, padding] = window;
    for (int64_t out = 0; out < y.numel(); ++out) {
      const int64_t pixel = out / y[3];
      for (int64_t place = 0; place < places(); ++place) {
        const int64_t row = pixel / y[2] % y[1] * stride.height - padding.height + place / size.width;
        const int64_t column = pixel % y[2] * stride.width - padding.width + place % size.width;
        if (row < 0 || row >= x[1] || column < 0 || column >= x[2]) continue;
        body(out, place, ((pixel / y[2] / y[1] * x[1] + row) * x[2] + column) * x[3] + out % y[3]);
      }
    }
  }
};

std::vector<Pooling> sliding_windows() {
  return {
      {{1, 1, 1, 1}, {.size = 1}, {1, 1, 1, 1}},
      {{2, 7, 6, 19}, {.size = 3, .stride = 2, .padding = 1}, {2, 4, 3, 19}},
      {{2, 5, 4, 16}, {}, {2, 2, 2, 16}},  // The last row is in no window.
      {{3, 4, 5, 3}, {.size = 3, .stride = 1, .padding = 1}, {3, 4, 5, 3}},
      {{2, 8, 7, 5}, {.size = {2, 4}, .stride = {3, 1}, .padding = {0, 2}}, {2, 3, 8, 5}},
      {{2, 16, 16, 3}, {.size = 16}, {2, 1, 1, 3}},
      {{2, 3, 3, 2}, {.size = 3, .padding = 1}, {2, 1, 1, 2}},  // One window, but not of the whole image.
      {{0, 4, 4, 3}, {}, {0, 2, 2, 3}},
  };
}

void check_max_pool(Workbench& bench, const Pooling& p, const Values& values) {
  SCOPED_TRACE(to_string(p.x));
  ASSERT_EQ(kernels::pooled_shape(p.x, p.window), p.y);
  const Tensor x = bench.tensor(values, p.x, bench.dtype());
  const Values xs = bench.read(x);
  Values maxima(p.y.numel());
  Values places(p.y.numel());
  std::vector<int64_t> sources(p.y.numel(), -1);
  p.for_each_input([&](int64_t out, int64_t place, int64_t in) {
    if (sources[out] >= 0 && !std::isnan(xs[in]) && !(xs[in] > maxima[out])) return;
    maxima[out] = xs[in];
    places[out] = static_cast<double>(place);
    sources[out] = in;
  });
  const Tensor y = bench.blank(p.y);
  const Tensor winners = bench.blank(p.y, DType::kBFloat16);
  kernels::max_pool(bench.backend(), y, winners, x, p.window);
  EXPECT_TRUE(bench.equals(y, maxima));
  EXPECT_TRUE(agree(bench.read(winners), places, 0, 0));

  const Tensor dy = bench.random(p.y);
  const Values dys = bench.read(dy);
  Values dxs(x.numel());
  for (int64_t out = 0; out < p.y.numel(); ++out) dxs[sources[out]] += dys[out];
  for (const auto write : kWrites) {
    const Workbench::Result dx = bench.result(p.x, bench.dtype(), write);
    kernels::max_pool_backward(bench.backend(), dx, dy, winners, p.window);
    EXPECT_TRUE(bench.holds(dx, dxs, sum_tolerance(9)));
  }
}

TEST_P(Kernel, MaxPoolSendsEachGradientToItsWinner) {
  for (const Pooling& p : sliding_windows()) check_max_pool(*this, p, read(random(p.x)));
}

TEST_P(Kernel, MaxPoolTakesTheFirstOfTiesAndTheLastNaNAndNeverPadding) {
  const std::array choices{-kInfinity, -kInfinity, -kInfinity, -kInfinity, -2.0, -2.0, -1.0, kInfinity, kNaN};
  for (const Pooling& p : sliding_windows()) {
    for (const int32_t variety : {1, 7, 9}) {
      const std::vector<int32_t> chosen = random_ids(p.x.numel(), variety, 1);
      check_max_pool(*this, p, tabulate(p.x.numel(), [&](int64_t i) { return choices[chosen[i]]; }));
    }
  }
}

TEST_P(Kernel, MaxPoolNumbersAllOf256Places) {
  const Pooling p{{1, 16, 16, 3}, {.size = 16}, {1, 1, 1, 3}};
  check_max_pool(*this, p, tabulate(p.x.numel(), [](int64_t i) { return i / 3 == 253 + i % 3 ? 1 : 0; }));
}

void check_average_pool(Workbench& bench, const Pooling& p) {
  SCOPED_TRACE(to_string(p.x));
  const Tensor x = bench.random(p.x);
  const Tensor dy = bench.random(p.y);
  const Values xs = bench.read(x);
  const Values dys = bench.read(dy);
  const auto places = static_cast<double>(p.places());
  Values ys(dys.size());
  Values dxs(xs.size());
  p.for_each_input([&](int64_t out, int64_t /*place*/, int64_t in) {
    ys[out] += xs[in] / places;
    dxs[in] += dys[out] / places;
  });
  const Tensor y = bench.blank(p.y);
  kernels::average_pool(bench.backend(), y, x, p.window);
  EXPECT_TRUE(bench.holds(y, ys, sum_tolerance(p.places()) / places));
  for (const auto write : kWrites) {
    const Workbench::Result dx = bench.result(p.x, bench.dtype(), write);
    kernels::average_pool_backward(bench.backend(), dx, dy, p.window);
    EXPECT_TRUE(bench.holds(dx, dxs, write == kernels::Write::kAdd ? sum_tolerance(0) : sum_tolerance(9) / places));
  }
}

TEST_P(Kernel, AveragePoolCountsPaddingAsZeros) {
  for (const Pooling& p : sliding_windows()) check_average_pool(*this, p);
}

/// Wide ones that a GPU cuts across, and tall ones that it cuts into bands.
std::vector<Shape> whole_images() {
  return {{1, 1, 1, 1}, {3, 7, 7, 16}, {2, 2, 3, 267}, {2, 23, 25, 19}, {0, 2, 2, 3}};
}

TEST_P(Kernel, AveragePoolTakesWholeImages) {
  for (const Shape& x : whole_images()) check_average_pool(*this, {x, {.size = {x[1], x[2]}}, {x[0], 1, 1, x[3]}});
}

TEST_F(Fp32Kernel, AveragePoolTakesAWholeImageOf224By224) {
  check_average_pool(*this, {{1, 224, 224, 2}, {.size = 224}, {1, 1, 1, 2}});
}

TEST_P(Kernel, GateChannelsScalesByASigmoid) {
  for (const Shape& shape : whole_images()) {
    SCOPED_TRACE(to_string(shape));
    const Tensor x = random(shape);
    const Tensor dy = random(shape);
    const Tensor gate = random({shape[0], shape[3]}, dtype(), 4);
    const Values xs = read(x);
    const Values dys = read(dy);
    const Values gates = read(gate);
    const int64_t pixels = shape[1] * shape[2];
    Values ys(xs.size());
    Values dxs(xs.size());
    Values dgates(gates.size());
    for (int64_t i = 0; i < x.numel(); ++i) {
      const int64_t own = i / shape[3] / pixels * shape[3] + i % shape[3];
      const double sigmoid = 1 / (1 + std::exp(-gates[own]));
      ys[i] = xs[i] * sigmoid;
      dxs[i] = dys[i] * sigmoid;
      dgates[own] += dys[i] * xs[i] * sigmoid * (1 - sigmoid);
    }
    const Tensor y = blank(shape);
    const Tensor dx = blank(shape);
    const Tensor dgate = blank(gate.shape());
    kernels::gate_channels(backend(), y, x, gate);
    kernels::gate_channels_backward(backend(), dx, dgate, dy, x, gate);
    EXPECT_TRUE(holds(y, ys, sum_tolerance(0)));
    EXPECT_TRUE(holds(dx, dxs, sum_tolerance(0)));
    EXPECT_TRUE(holds(dgate, dgates, sum_tolerance(pixels)));
  }
}

}  // namespace
}  // namespace fsdp::test
