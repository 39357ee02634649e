// oneDNN's matmuls. Its matmul primitive runs in fp32 on any processor, and takes the same descriptions as in bf16.
#include "kernels/cpu/gemm.h"

#include <sys/time.h>

#include <atomic>
#include <csignal>

#include "kernels/cpu/backend.h"
#include "tests/kernels/workbench.h"

namespace fsdp::test {
namespace {

using namespace kernels;

/// Multiplies corners of two square matrices into the corner of a third. Returns whether the primitive took that on.
bool check_corner_matmul(DType dtype, bool transpose_a, bool transpose_b, bool add) {
  constexpr int64_t kSide = 48, kRows = 21, kColumns = 35, kInner = 43;
  Workbench bench(make_cpu_backend(), {dtype});
  const Tensor a = bench.random({kSide, kSide});
  const Tensor b = bench.random({kSide, kSide});
  const Tensor c = bench.random({kSide, kSide}, kFp32);
  const Values as = bench.read(a), bs = bench.read(b);
  Values expected = bench.read(c);
  const bool done = cpu::try_multiply_as(dtype,
                                         {c.values<float>().data(),
                                          kSide,
                                          {a.data(), kSide, transpose_a},
                                          {b.data(), kSide, transpose_b},
                                          kRows,
                                          kColumns,
                                          kInner,
                                          add},
                                         2);
  const auto at = [](int64_t row, int64_t column, bool transposed) {
    return transposed ? column * kSide + row : row * kSide + column;
  };
  for (int64_t row = 0; done && row < kRows; ++row) {
    for (int64_t column = 0; column < kColumns; ++column) {
      double& sum = expected[at(row, column, false)];
      if (!add) sum = 0;
      for (int64_t i = 0; i < kInner; ++i) sum += as[at(row, i, transpose_a)] * bs[at(i, column, transpose_b)];
    }
  }
  EXPECT_TRUE(bench.holds(c, expected, 4 * roundoff(kFp32) * kInner));
  return done;
}

TEST(CpuMatmul, ThePrimitiveFollowsStridesAndTranspositionsAndAdds) {
  for (int flags = 0; flags < 8; ++flags) {
    EXPECT_TRUE(check_corner_matmul(kFp32, (flags & 1) != 0, (flags & 2) != 0, (flags & 4) != 0)) << flags;
  }
}

TEST(CpuMatmul, ThePrimitiveInBf16IsRightOrLeavesTheResultAlone) {
  RecordProperty("bf16_instructions", cpu::has_bf16_matmul() ? "yes" : "no");
  for (int flags = 0; flags < 8; ++flags) {
    const bool done = check_corner_matmul(DType::kBFloat16, (flags & 1) != 0, (flags & 2) != 0, (flags & 4) != 0);
    EXPECT_TRUE(done || !cpu::has_bf16_matmul()) << flags;
  }
}

std::atomic<int> alarms;

void use_some_stack(int) {
  std::array<volatile char, 4096> frame;
  for (volatile char& byte : frame) byte = -1;
  ++alarms;
}

// A handler that ran inside oneDNN's matmul would corrupt the heap, and end this process.
TEST(CpuMatmul, SurvivesAnApplicationsSignals) {
  constexpr int64_t kSide = 96, kInner = 600;
  const std::vector<float> ones(kSide * kInner, 1);
  const auto handler = std::signal(SIGALRM, use_some_stack);
  const itimerval often{{0, 500}, {0, 500}}, never{};
  setitimer(ITIMER_REAL, &often, nullptr);
  for (const int threads : {1, 2}) {
    for (alarms = 0; alarms < 200;) {
      std::vector<float> c(kSide * kSide);
      cpu::multiply({c.data(), kSide, {ones.data(), kInner}, {ones.data(), kSide}, kSide, kSide, kInner}, threads);
      EXPECT_EQ(std::ranges::count(c, kInner), kSide * kSide);
    }
  }
  setitimer(ITIMER_REAL, &never, nullptr);
  std::signal(SIGALRM, handler);
}

}  // namespace
}  // namespace fsdp::test
