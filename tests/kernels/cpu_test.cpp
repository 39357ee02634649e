// What only the CPU back end promises.
#include <hwy/targets.h>
#include <omp.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cmath>
#include <cstdlib>
#include <numbers>
#include <numeric>

#include "kernels/batch_norm/batch_norm.h"
#include "kernels/cpu/backend.h"
#include "kernels/cpu/host_math.h"
#include "kernels/distributions/distributions.h"
#include "kernels/kernels.h"
#include "tests/kernels/workbench.h"

namespace fsdp::test {
namespace {

using namespace kernels;

/// FSDP_TEST_SIMD=AVX2 or =portable hides the processor's wider vectors from the whole suite.
class NarrowerVectors : public testing::Environment {
  void SetUp() override {
    const char* name = std::getenv("FSDP_TEST_SIMD");
    if (name == nullptr) return;
    const bool avx2 = std::string_view(name) == "AVX2";
    ASSERT_TRUE(avx2 || std::string_view(name) == "portable") << "FSDP_TEST_SIMD must be AVX2 or portable";
    hwy::SetSupportedTargetsForTest((avx2 ? hwy::SupportedTargets() & HWY_AVX2 : 0) | HWY_SCALAR);
  }
};

[[maybe_unused]] const auto* const kNarrowerVectors = testing::AddGlobalTestEnvironment(new NarrowerVectors);

/// Every kernel but oneDNN's, on enough elements that three threads share each. Returns all that they wrote.
std::vector<Tensor> run_everything(Workbench& bench) {
  constexpr int64_t kLength = 67;
  constexpr int64_t kRows = 3 * kLength;
  constexpr int64_t kWidth = 265;
  Backend& on = bench.backend();
  std::vector<Tensor> written;
  const auto out = [&](const Shape& shape, DType type) { return written.emplace_back(bench.blank(shape, type)); };
  const Tensor x = bench.random({3, kLength, kWidth});
  const Tensor dy = bench.random(x.shape());
  const auto like_x = [&] { return out(x.shape(), x.dtype()); };
  const Tensor weight = bench.random({kWidth});
  const Tensor ids = bench.ids(random_ids(kRows, 50, 1));
  const Tensor half = bench.scalar(0.5);
  const DropoutMask mask{0.1f, 5, 3};

  zero(on, out({2 * x.numel() + 1}, x.dtype()));
  fill(on, like_x(), 2);
  scale(on, like_x(), x, 0.3f);
  add(on, like_x(), x, weight);
  activate(on, like_x(), x, Activation::kGelu);
  activate_backward(on, like_x(), dy, x, Activation::kGeluTanh);
  dropout(on, like_x(), x, mask);
  sum_rows(on, out({kWidth}, kFp32), x);

  const Tensor statistics = out({kRows, 2}, kFp32);
  layer_norm(on, like_x(), statistics, x, weight, weight, 1e-5f);
  layer_norm_backward(on, like_x(), out({kWidth}, kFp32), out({kWidth}, kFp32), dy, x, statistics, weight);
  const Tensor qkv = bench.random({3, kLength, 3 * kWidth});
  const Tensor mixed = like_x();
  const Tensor head_sums = out({3, 5, kLength}, kFp32);
  attention(on, mixed, head_sums, qkv, {mask});
  attention_backward(on, out(qkv.shape(), x.dtype()), dy, mixed, head_sums, qkv, {mask});
  const Tensor grouped = bench.random({3, kLength, kWidth / 5 * 7});
  attention_backward(on, out(grouped.shape(), x.dtype()), dy, mixed, head_sums, grouped, {mask});
  const Tensor inverse_rms = out({kRows}, kFp32);
  rms_norm(on, like_x(), inverse_rms, x, weight, 1e-5f);
  rms_norm_backward(on, like_x(), out({kWidth}, kFp32), dy, x, inverse_rms, weight);
  glu(on, like_x(), {x, dy}, Gate::kSilu);
  glu_backward(on, {like_x(), like_x()}, dy, {x, dy}, Gate::kSilu);
  const Tensor heads = bench.random({3, kLength, 11 * 26});
  rope(on, out(heads.shape(), x.dtype()), heads, bench.random({kLength, 26}, kFp32), 26);
  embedding(on, like_x(), x, ids);
  embedding_backward(on, out({50, kWidth}, kFp32), dy, ids);

  const Tensor images = bench.random({3, 8, 9, kWidth});
  const Tensor gate = bench.random({3, kWidth});
  const auto like_images = [&] { return out(images.shape(), x.dtype()); };
  const PoolWindow window{.size = 3, .stride = 1, .padding = 1};
  const Tensor winners = out(images.shape(), DType::kBFloat16);
  max_pool(on, like_images(), winners, images, window);
  max_pool_backward(on, like_images(), images, winners, window);
  average_pool(on, like_images(), images, window);
  average_pool_backward(on, like_images(), images, window);
  gate_channels(on, like_images(), images, gate);
  gate_channels_backward(on, like_images(), out(gate.shape(), x.dtype()), images, images, gate);

  const Tensor moments = out({moments_numel(kWidth)}, kFp32);
  const Tensor channel_statistics = out({statistics_numel(kWidth)}, kFp32);
  const Tensor channel_sums = out({2, kWidth}, kFp32);
  channel_moments(on, moments, x);
  merge_moments(on, channel_statistics, {}, moments, 1e-5f);
  batch_norm(on, like_x(), x, channel_statistics, weight, weight);
  batch_norm_sums(on, channel_sums, dy, x, channel_statistics);
  batch_norm_backward(on, like_x(), dy, channel_statistics, weight, x, channel_sums);

  const Tensor log_p = out(x.shape(), kFp32);
  const Tensor scores = bench.random(x.shape(), kFp32);
  log_softmax(on, log_p, scores, 2);
  log_sum_exp_columns(on, out({kLength * kWidth}, kFp32), scores.reshape({3, kLength * kWidth}));
  soft_cross_entropy(on, out({kRows}, kFp32), log_p, scores);
  soft_cross_entropy_backward(on, out(x.shape(), kFp32), half, log_p, scores, 2);

  const Tensor row_sums = out({kRows}, kFp32);
  cross_entropy(on, out({kRows}, kFp32), row_sums, x, ids);
  cross_entropy_backward(on, like_x(), half, x, row_sums, ids);
  squared_error(on, out({kRows}, kFp32), x, dy);
  squared_error_backward(on, like_x(), half, x, dy);

  const Tensor grad = bench.random(x.shape(), kFp32);
  const std::array state{out(x.shape(), kFp32), out(x.shape(), kFp32), out(x.shape(), kFp32)};
  fill_random(on, state[0], 5, {});
  zero(on, state[1]);
  zero(on, state[2]);
  total(on, out({}, kFp32), grad);
  const Tensor squares = make_exact_total(on);
  const Tensor factor = out({}, kFp32);
  add_to_norm(on, squares, grad);
  clip_factor(on, out({}, kFp32), factor, squares, 1);
  adamw_step(on, {state[0], grad, factor, like_x()}, state[1], state[2], {}, 1);
  sgd_step(on, {state[0], grad, factor}, state[1], {.momentum = 0.9});
  return written;
}

TEST(CpuKernels, ResultsDoNotDependOnTheNumberOfThreads) {
  for (const DType dtype : {kFp32, DType::kBFloat16}) {
    Workbench alone(make_cpu_backend(1), {dtype});
    const std::vector<Tensor> expected = run_everything(alone);
    for (const int threads : {2, 3}) {
      Workbench team(make_cpu_backend(threads), {dtype});
      const std::vector<Tensor> actual = run_everything(team);
      for (size_t i = 0; i < actual.size(); ++i) {
        EXPECT_TRUE(agree(team.read(actual[i]), alone.read(expected[i]), 0, 0)) << "output " << i << " on " << threads;
      }
    }
  }
}

TEST(CpuKernels, AThreadedMatmulLeavesTheApplicationsOpenMpSettingAlone) {
  Workbench bench(make_cpu_backend(2), {});
  const int original = omp_get_max_threads();
  omp_set_num_threads(5);
  const Tensor ones = bench.tensor(Values(200 * 200, 1), {200, 200}, kFp32);
  const Tensor c = bench.blank({200, 200});
  matmul(bench.backend(), c, ones, ones, {.bias = ones.slice(0, 1)});
  EXPECT_TRUE(bench.equals(c, Values(200 * 200, 201)));
  EXPECT_EQ(omp_get_max_threads(), 5);
  omp_set_num_threads(original);
}

TEST(CpuKernels, ThreadsShareAMatmulByRowsOrByColumns) {
  for (const auto& [m, n] : {std::pair<int64_t, int64_t>(301, 21), {7, 530}, {150, 170}}) {
    for (const int threads : {2, 3, 4}) {
      Workbench bench(make_cpu_backend(threads), {});
      constexpr int64_t kTerms = 270;
      // Row i of a holds i, and column j of b holds j.
      const Tensor a = bench.tensor(tabulate(kTerms * m, [m = m](int64_t at) { return at % m; }), {kTerms, m}, kFp32);
      const Tensor b = bench.tensor(tabulate(kTerms * n, [n = n](int64_t at) { return at % n; }), {kTerms, n}, kFp32);
      const Tensor c = bench.blank({m, n});
      matmul(bench.backend(), c, a, b, {.transpose_a = true, .bias = b.slice(0, 1)});
      EXPECT_TRUE(bench.equals(c, tabulate(m * n, [n = n](int64_t at) { return (kTerms * (at / n) + 1) * (at % n); })));
    }
  }
}

TEST(CpuKernels, AttentionTakesWorkspaceLinearInTheLength) {
  const auto workspace_bytes = [](int64_t length) {
    Workbench bench(make_cpu_backend(), {});
    const Tensor qkv = bench.random({1, length, 24});
    const Tensor y = bench.blank({1, length, 8});
    const Tensor log_sum_exp = bench.blank({1, 1, length});
    attention(bench.backend(), y, log_sum_exp, qkv, {});
    attention_backward(bench.backend(), bench.blank(qkv.shape()), y, y, log_sum_exp, qkv, {});
    return bench.backend().device().pool(Use::kWorkspace).stats().peak_live_bytes;
  };
  EXPECT_LE(workspace_bytes(256), 4 * workspace_bytes(64));
  EXPECT_LE(workspace_bytes(2048), 4 * workspace_bytes(512));  // Whose rows are padded.
}

/// A masked block that was computed would multiply these values by zero, and give NaN.
TEST(CpuKernels, AttentionSkipsTheBlocksThatAWindowOrDocumentsMask) {
  Workbench bench(make_cpu_backend(), {});
  const Shape shape{1, 192, 1};
  const Tensor x = bench.random(shape);
  const Tensor v = bench.tensor(tabulate(192, [](int64_t key) { return key < 100 ? kNaN : 1; }), shape, kFp32);
  std::vector<int32_t> ids(192);
  std::fill_n(ids.begin(), 100, 1);
  for (const AttentionSettings& settings :
       {AttentionSettings{.window = 29},
        AttentionSettings{.causal = false, .documents = bench.ids(ids).reshape({1, 192})}}) {
    const Tensor y = bench.blank(shape);
    attention(bench.backend(), y, bench.blank({1, 1, 192}), {x, x, v}, settings);
    EXPECT_TRUE(bench.holds(y.flatten().slice(128, 64), Values(64, 1), 1e-6));
  }
}

TEST(CpuKernels, AnIdOrTargetOutOfRangeIsAnError) {
  Workbench bench(make_cpu_backend(2), {});
  Backend& on = bench.backend();
  const Tensor x = bench.random({2, 3});
  const Tensor pair = bench.random({2});
  EXPECT_TRUE(fails_with([&] { embedding(on, x, x, bench.ids({0, 2})); }, {"id 2 at position 1", "2 rows"}));
  EXPECT_TRUE(fails_with([&] { embedding_backward(on, x, x, bench.ids({-1, 0})); }, {"id -1 at position 0"}));
  const Tensor targets = bench.ids({0, 3});
  EXPECT_TRUE(fails_with([&] { cross_entropy(on, pair, pair, x, targets); }, {"target 3 in row 1", "3 classes"}));
  EXPECT_TRUE(fails_with([&] { cross_entropy_backward(on, x, bench.scalar(1), x, pair, targets); }, {"target 3"}));
  EXPECT_TRUE(fails_with([] { make_cpu_backend(0); }, {"at least 1 thread"}));
}

TEST(CpuKernels, GeluIsAccurateAcrossItsRange) {
  Workbench bench(make_cpu_backend(), {});
  constexpr int64_t kCount = 1 << 15;
  const Values x = tabulate(kCount, [](int64_t i) { return (static_cast<double>(i) + 0.5) / 1024 - 16; });
  const Tensor y = bench.tensor(x, {kCount}, kFp32);
  activate(bench.backend(), y, y, Activation::kGelu);
  const Values ys = bench.read(y);
  // The distribution function, with 7.5e-8 from its formula and the rest from fp32.
  EXPECT_TRUE(agree(tabulate(kCount, [&](int64_t i) { return ys[i] / x[i]; }),
                    tabulate(kCount, [&](int64_t i) { return std::erfc(-x[i] / std::numbers::sqrt2) / 2; }), 0, 3e-7));
}

TEST(CpuKernels, ProbabilitiesAreAccurateUntilTheyFlushToZero) {
  Workbench bench(make_cpu_backend(), {});
  constexpr int64_t kCount = 120 * 64;
  const Values logits = tabulate(kCount, [](int64_t i) { return static_cast<double>(-i) / 64; });
  const Tensor row = bench.tensor(logits, {1, kCount}, kFp32);
  cross_entropy_backward(bench.backend(), row, bench.scalar(1), row, bench.scalar(0), bench.ids({0}));
  const Values expected =
      tabulate(kCount, [&](int64_t i) { return i == 0 || logits[i] < -60 ? 0 : std::exp(logits[i]); });
  EXPECT_TRUE(agree(bench.read(row), expected, 2 * roundoff(kFp32), 0));
}

TEST(CpuHostMath, RoundsTheProductBeforeAddingIt) {
  std::vector<float> y = random_floats(37, 1);
  const std::vector<float> x = random_floats(37, 2);
  std::vector<float> expected = y;
  for (size_t i = 0; i < x.size(); ++i) expected[i] += static_cast<float>(round_to(kFp32, double{x[i]} * 0.3f));
  cpu::scale_now({y.data(), kFp32, true}, {x.data()}, 37, 0.3f);
  cpu::scale_now({}, {}, 0);
  EXPECT_TRUE(same_bits(y, expected));
}

TEST(CpuHostMath, RefusesADTypeThatIsNotForComputing) {
  std::vector<float> floats(4);
  std::vector<int16_t> shorts(4);
  const auto widen = [&] { cpu::scale_now({floats.data()}, {shorts.data(), DType::kInt16}, 4); };
  const auto narrow = [&] { cpu::scale_now({shorts.data(), DType::kInt16}, {floats.data()}, 4); };
  EXPECT_TRUE(fails_with(widen, {"does not take int16"}));
  EXPECT_TRUE(fails_with(narrow, {"does not take int16"}));
}

TEST(CpuHostMath, EveryHalfSurvivesWideningAndNarrowing) {
  std::vector<uint16_t> halves(1 << 16);
  std::iota(halves.begin(), halves.end(), 0);
  Workbench bench(make_cpu_backend(), {});
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    const Values expected = bench.read(Tensor::borrow(halves.data(), 1 << 16, dtype));
    const Tensor wide = bench.blank({1 << 16}, kFp32);
    const Tensor narrow = bench.blank({1 << 16}, dtype);
    cpu::scale_now({wide.data()}, {halves.data(), dtype}, 1 << 16);
    cpu::scale_now({narrow.data(), dtype}, {wide.data()}, 1 << 16);
    EXPECT_TRUE(bench.equals(wide, expected));
    EXPECT_TRUE(bench.equals(narrow, expected));
  }
}

TEST(CpuHostMath, ATailStopsAtTheEndOfItsPage) {
  const int64_t page = sysconf(_SC_PAGESIZE);
  void* pages = mmap(nullptr, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  ASSERT_NE(pages, MAP_FAILED);
  std::byte* end = static_cast<std::byte*>(pages) + page;
  ASSERT_EQ(mprotect(end, page, PROT_NONE), 0);
  for (const DType dtype : {kFp32, DType::kBFloat16}) {
    for (int64_t count = 1; count < 20; ++count) {
      std::byte* data = end - count * size_of(dtype);
      std::vector<float> values(count, 1);
      cpu::scale_now({data, dtype}, {values.data()}, count, 3);
      cpu::scale_now({values.data()}, {data, dtype}, count);
      EXPECT_EQ(values, std::vector<float>(count, 3));
    }
  }
  munmap(pages, 2 * page);
}

}  // namespace
}  // namespace fsdp::test
