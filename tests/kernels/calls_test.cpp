// How a call describes itself, and how a back end finds its kernel.
#include "kernels/matmul/calls.h"

#include "kernels/any_call.h"
#include "kernels/kernel_table.h"
#include "kernels/optimizers/calls.h"
#include "tests/kernels/workbench.h"

namespace fsdp::test {
namespace {

struct Unlisted {
  static constexpr const char* kName = "unlisted";
};

TEST(CpuCalls, ACallGivesItsNameActivityAndFlops) {
  const kernels::call::Matmul matmul{.m = 2, .n = 3, .k = 5};
  const kernels::call::Any any(matmul);
  EXPECT_STREQ(any.name(), "matmul");
  EXPECT_EQ(any.work(7).activity, Activity::kMatmul);
  EXPECT_EQ(any.work(7).bytes, 7);
  EXPECT_EQ(any.work(7).flops, 60);
  EXPECT_EQ(any.get_if<kernels::call::Matmul>(), &matmul);
  EXPECT_EQ(any.get_if<Unlisted>(), nullptr);
  EXPECT_EQ(kernels::call::Any(kernels::call::SgdStep{}).work(0).activity, Activity::kOptimizer);
  EXPECT_EQ(kernels::call::Any(Unlisted{}).work(0).activity, Activity::kKernels);
}

TEST(CpuCalls, TwoKernelsCannotShareAName) {
  struct DoNothing {
    void operator()(int /*where*/, const Unlisted& /*call*/) const {}
  };
  kernels::BasicKernelTable<int> table;
  const auto add = [&] { table.add<DoNothing>(kernels::call::List<Unlisted>()); };
  add();
  EXPECT_TRUE(fails_with(add, {"two kernels are named unlisted"}));
}

TEST_F(Fp32Kernel, ACallThatNoOperationListsIsRefused) {
  const auto launch = [&] { backend().launch(backend().device().compute(), kernels::call::Any(Unlisted{})); };
  EXPECT_TRUE(fails_with(launch, {"no kernel named unlisted", "calls.h"}));
}

}  // namespace
}  // namespace fsdp::test
