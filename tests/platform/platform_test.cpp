

#include "tests/platform/emulated.h"
#include "tests/support/expect.h"
#include "tests/support/log_book.h"

namespace fsdp::test {
namespace {

class Choice : public Emulated {
 protected:
  /// The name of each rank's device.
  std::vector<std::string> open(int ranks, DeviceChoice device) {
    std::vector<std::string> names(ranks);
    run_on_threads(ranks, [&](Communicator& host) {
      const PlatformOptions options{device, 1, host.rank(), false, {.log = log_.logger(host.rank())}};
      names[host.rank()] = open_platform(host, options).backend->device().name();
    });
    return names;
  }

  testing::AssertionResult is_refused_with(const std::vector<std::string_view>& parts) {
    return fails_with([&] { open(2, DeviceChoice::kCuda); }, parts);
  }

  LogBook log_;
};

using Names = std::vector<std::string>;

TEST_F(Choice, EachLocalRankGetsItsOwnGpu) {
  EXPECT_EQ(open(2, DeviceChoice::kAuto), (Names{"cuda:0 (emulated GPU)", "cuda:1 (emulated GPU)"}));
  EXPECT_EQ(log_.str(), "");
}

TEST_F(Choice, MoreRanksThanGpusShareThemAndAreWarnedOnce) {
  emulator::reset({.gpus = 2});
  EXPECT_EQ(open(3, DeviceChoice::kCuda)[2], "cuda:0 (emulated GPU)");
  EXPECT_NE(log_.str().find("some ranks share a GPU"), std::string::npos);
  EXPECT_EQ(std::ranges::count(log_.str(), '\n'), 1);
}

TEST_F(Choice, TheCpuNeedsNoPlugin) {
  const ScopedVariable plugin("FSDP_CUDA_PLUGIN", "/no such folder/libfsdp_cuda.so");
  EXPECT_EQ(open(2, DeviceChoice::kCpu), (Names{"cpu", "cpu"}));
  EXPECT_EQ(log_.str(), "");
}

TEST_F(Choice, AutoSaysOnceWhyItChoseTheCpu) {
  emulator::reset({.gpus = 0});
  EXPECT_EQ(open(3, DeviceChoice::kAuto), (Names{"cpu", "cpu", "cpu"}));
  EXPECT_NE(log_.str().find("computing on the CPU: no GPU is visible"), std::string::npos);
  EXPECT_EQ(std::ranges::count(log_.str(), '\n'), 1);
}

TEST_F(Choice, OneRankWhoseGpuFailsIsAnErrorOnAllRanksEvenUnderAuto) {
  run_on_threads(3, [&](Communicator& host) {
    PlatformOptions options{.local_rank = host.rank() == 1 ? -1 : host.rank()};
    const auto open_with_a_bad_rank = [&] { open_platform(host, options); };
    EXPECT_TRUE(fails_with(open_with_a_bad_rank, {"cannot be used", "on rank 1", "cudaSetDevice", "--device cpu"}));
    options.device = DeviceChoice::kCuda;
    EXPECT_TRUE(fails_with(open_with_a_bad_rank, {"on rank 1", "cudaSetDevice"}));
  });
}

TEST_F(Choice, CudaWithoutAVisibleGpuIsOneClearError) {
  const ScopedVariable visible("CUDA_VISIBLE_DEVICES", "");
  emulator::reset({});
  EXPECT_TRUE(is_refused_with({"no GPU is visible with CUDA_VISIBLE_DEVICES=''", "--device cpu"}));
}

TEST_F(Choice, CudaWithAMissingOrForeignPluginIsOneClearError) {
  const ScopedVariable missing("FSDP_CUDA_PLUGIN", "/no such folder/libfsdp_cuda.so");
  EXPECT_TRUE(is_refused_with({"cannot be loaded", "/no such folder/libfsdp_cuda.so", "--device cpu"}));
  const ScopedVariable foreign("FSDP_CUDA_PLUGIN", FSDP_FOREIGN_LIBRARY);
  EXPECT_TRUE(is_refused_with({"is not the CUDA back end of fsdp"}));
}

}  // namespace
}  // namespace fsdp::test
