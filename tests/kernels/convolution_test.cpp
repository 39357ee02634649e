#include <algorithm>
#include <cmath>

#include "kernels/convolution/cpu.h"
#include "kernels/cpu/backend.h"
#include "kernels/kernels.h"
#include "tests/kernels/sums.h"
#include "tests/kernels/workbench.h"

namespace fsdp::test {
namespace {

struct Problem {
  Shape x, weight;
  ConvolutionOptions options;

  /// Finds the size of the output by counting the places where the window fits.
  Shape y() const {
    const auto places = [](int64_t inputs, int64_t taps, int64_t stride, int64_t padding, int64_t dilation) {
      int64_t count = 0;
      for (int64_t first = -padding; first + (taps - 1) * dilation < inputs + padding; first += stride) ++count;
      return count;
    };
    const auto& [stride, padding, dilation, groups] = options;
    return {x[0], places(x[1], weight[2], stride.height, padding.height, dilation.height),
            places(x[2], weight[3], stride.width, padding.width, dilation.width), weight[0]};
  }
};

struct Expected {
  Values y, dx, dweight;
};

/// Each product of an input and a weight is one term of each pass.
Expected convolve(const Problem& p, const Values& x, const Values& weight, const Values& dy) {
  const auto& [stride, padding, dilation, groups] = p.options;
  const Shape y = p.y();
  const int64_t taps = p.weight[2] * p.weight[3];
  const int64_t filter = p.weight[1] * taps;
  Expected expected{Values(dy.size()), Values(x.size()), Values(weight.size())};
  for (int64_t out = 0; out < y.numel(); ++out) {
    const int64_t channel = out % y[3];
    const int64_t pixel = out / y[3];
    const int64_t first_input = channel / (y[3] / groups) * p.weight[1];
    for (int64_t tap = 0; tap < taps; ++tap) {
      const int64_t row = pixel / y[2] % y[1] * stride.height - padding.height + tap / p.weight[3] * dilation.height;
      const int64_t column = pixel % y[2] * stride.width - padding.width + tap % p.weight[3] * dilation.width;
      if (row < 0 || row >= p.x[1] || column < 0 || column >= p.x[2]) continue;
      const int64_t first = ((pixel / y[2] / y[1] * p.x[1] + row) * p.x[2] + column) * p.x[3] + first_input;
      for (int64_t input = 0; input < p.weight[1]; ++input) {
        const int64_t factor = channel * filter + input * taps + tap;
        expected.y[out] += x[first + input] * weight[factor];
        expected.dx[first + input] += dy[out] * weight[factor];
        expected.dweight[factor] += dy[out] * x[first + input];
      }
    }
  }
  return expected;
}

/// A GPU gives a weight's gradient in the images' dtype, before it is widened or added to anything.
double early_rounding(const Workbench& bench, const Workbench::Result& dweight, const Values& expected) {
  const bool last = dweight.write == kernels::Write::kOverwrite && dweight.tensor.dtype() == bench.dtype();
  if (last || bench.backend().device().space() == Space::kHost) return 0;
  return roundoff(bench.dtype()) * std::max(std::ranges::max(expected), -std::ranges::min(expected));
}

void check_convolution(Workbench& bench, const Problem& p) {
  SCOPED_TRACE(to_string(p.x) + " by " + to_string(p.weight));
  ASSERT_EQ(kernels::convolved_shape(p.x, p.weight, p.options), p.y());
  const Tensor x = bench.random(p.x);
  const Tensor weight = bench.random(p.weight);
  const Tensor dy = bench.random(p.y());
  const Expected expected = convolve(p, bench.read(x), bench.read(weight), bench.read(dy));

  const Tensor y = bench.blank(p.y());
  kernels::convolution(bench.backend(), y, x, weight, p.options);
  EXPECT_TRUE(bench.holds(y, expected.y, sum_tolerance(weight.numel() / p.weight[0])));
  for (const auto write : kWrites) {
    const Workbench::Result dx = bench.result(p.x, bench.dtype(), write);
    kernels::convolution_backward_input(bench.backend(), dx, dy, weight, p.options);
    EXPECT_TRUE(bench.holds_product(dx, expected.dx, sum_tolerance(weight.numel() / p.x[3])));
    for (const DType type : {bench.dtype(), kFp32}) {
      const Workbench::Result dweight = bench.result(p.weight, type, write);
      kernels::convolution_backward_weight(bench.backend(), dweight, dy, x, p.options);
      const double tolerance = sum_tolerance(dy.shape().rows()) + early_rounding(bench, dweight, expected.dweight);
      EXPECT_TRUE(bench.holds(dweight, expected.dweight, tolerance));
    }
  }
}

TEST_P(Kernel, ConvolutionSlidesWithAnyStridePaddingAndDilation) {
  const std::vector<Problem> problems{
      {{1, 1, 1, 1}, {1, 1, 1, 1}},
      {{2, 5, 6, 16}, {16, 16, 3, 3}, {.padding = 1}},
      {{2, 11, 9, 3}, {5, 3, 7, 7}, {.stride = 2, .padding = 3}},
      {{3, 6, 5, 19}, {7, 19, 1, 1}},
      {{2, 6, 8, 8}, {17, 8, 1, 1}, {.stride = 2}},  // Most inputs have no gradient.
      {{2, 7, 6, 5}, {3, 5, 3, 3}, {.padding = 2, .dilation = 2}},
      {{2, 9, 12, 3}, {4, 3, 2, 3}, {.stride = {3, 2}, .padding = {0, 1}, .dilation = {1, 3}}},
      {{1, 2, 3, 2}, {3, 2, 1, 2}, {.padding = {2, 3}}},  // Some windows see only padding.
      {{3, 4, 5, 1}, {9, 1, 4, 5}},
      {{0, 4, 4, 3}, {2, 3, 3, 3}},
  };
  for (const Problem& problem : problems) check_convolution(*this, problem);
}

/// The CPU unfolds these into one matmul.
TEST_P(Kernel, ConvolutionTakesLargeWeightsOnFewPixels) {
  check_convolution(*this, {{2, 2, 2, 121}, {123, 121, 3, 3}, {.padding = 1}});
  check_convolution(*this,
                    {{1, 4, 7, 150}, {147, 150, 2, 3}, {.stride = {3, 2}, .padding = {0, 2}, .dilation = {1, 3}}});
}

/// The batches on either side of 256 output pixels take different routes, and few filters make oneDNN's the smaller.
TEST(CpuConvolution, AShorterBatchNeedsNoMoreWorkspace) {
  const auto backend = make_cpu_backend(1);
  kernels::cpu::ConvolutionPlans plans;
  const auto workspace = [&](int64_t images) {
    const kernels::call::Axis axis{.inputs = 4, .outputs = 4, .taps = 3, .stride = 1, .padding = 1, .dilation = 1};
    const kernels::call::Convolution call{.shape = {images, 512, 32, 1, axis, axis}};
    return call.cpu_workspace({backend->device(), 1, &plans});
  };
  for (const int64_t images : {1, 15, 16}) EXPECT_LE(workspace(images), workspace(17)) << images;
}

TEST_P(Kernel, ConvolutionKeepsGroupsApart) {
  const std::vector<Problem> problems{
      {{2, 5, 4, 6}, {9, 2, 3, 2}, {.padding = 1, .groups = 3}},
      {{2, 6, 6, 16}, {16, 8, 3, 3}, {.stride = 2, .padding = 1, .groups = 2}},
      {{2, 3, 3, 10}, {4, 5, 1, 1}, {.groups = 2}},
      {{2, 5, 7, 19}, {19, 1, 3, 3}, {.stride = {1, 2}, .padding = 1, .groups = 19}},
      {{1, 6, 5, 4}, {8, 1, 3, 3}, {.padding = 2, .dilation = 2, .groups = 4}},
  };
  for (const Problem& problem : problems) check_convolution(*this, problem);
}

/// The emulated GPU takes these as two images and then one, which starts at an odd address.
TEST_F(Fp32Kernel, ConvolutionTakesALargeBatchInPieces) {
  check_convolution(*this, {{3, 151, 149, 5}, {2, 5, 2, 3}, {.stride = 7}});
}

TEST_P(Kernel, CopyImageRowsLeavesTheOtherRowsAlone) {
  struct Rows {
    int64_t y_first, x_first, count;
  };
  for (const int64_t batch : {3, 0}) {
    const Tensor x = random({batch, 4, 3, 5});
    const Values xs = read(x);
    for (const Rows rows : {Rows{0, 0, 4}, {5, 3, 1}, {1, 2, 2}, {6, 4, 0}}) {
      for (const auto write : kWrites) {
        const Tensor y = random({batch, 6, 3, 5});
        Values expected = read(y);
        for (int64_t i = 0; i < y.numel(); ++i) {
          const int64_t row = i / 15 % 6 - rows.y_first;
          if (row < 0 || row >= rows.count) continue;
          if (write == kernels::Write::kOverwrite) expected[i] = 0;
          expected[i] = round_to(kFp32, expected[i] + xs[(i / 90 * 4 + rows.x_first + row) * 15 + i % 15]);
        }
        kernels::copy_image_rows(backend(), {y, write}, rows.y_first, x, rows.x_first, rows.count);
        EXPECT_TRUE(equals(y, expected));
      }
    }
  }
}

}  // namespace
}  // namespace fsdp::test
