// The fsdp command and its plug-in, in processes of their own.
#include "tests/cli/command.h"

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "tests/cli/plan_sample.h"

namespace fsdp::test {
namespace {

constexpr std::string_view kEmulated = "env -u CUDA_VISIBLE_DEVICES FSDP_CUDA_PLUGIN='" FSDP_EMULATED_PLUGIN "' ";

class GpuCommand : public CommandTest {
 protected:
  Result train_with(std::string_view prefix, int ranks, std::string_view arguments) const {
    return fsdp(
        ranks,
        fmt::format(
            "train --model tiny --data text.txt --steps 3 --global-batch 5 --micro-batch 2 --param-dtype fp32 {}",
            arguments),
        std::string(prefix));
  }
};

bool mentions(const Result& result, std::string_view text) { return result.log.find(text) != std::string::npos; }

TEST_F(GpuCommand, WritesTheSameBytesOnAnyNumberOfGpusAndFollowsTheCpu) {
  ASSERT_TRUE(succeeded(train_with("", kNoLauncher, "--device cpu --out cpu")));
  const Result alone = train_with(kEmulated, kNoLauncher, "--deterministic --out alone");
  ASSERT_TRUE(succeeded(alone));
  EXPECT_TRUE(mentions(alone, "1 rank on cuda:0")) << alone.log;
  const double loss = metrics("cpu")[2]["loss"];
  EXPECT_NEAR(metrics("alone")[2]["loss"].get<double>(), loss, 1e-5 * loss);

  for (const int gpus : {3, 1}) {
    const std::string prefix = fmt::format("{}FSDP_EMULATOR_GPUS={}", kEmulated, gpus);
    const Result result = train_with(prefix, 3, fmt::format("--device cuda --deterministic --out {}", gpus));
    ASSERT_TRUE(succeeded(result));
    EXPECT_EQ(mentions(result, "share a GPU"), gpus == 1) << result.log;
    EXPECT_TRUE(weights(std::to_string(gpus)) == weights("alone")) << gpus << " GPUs";
  }
}

using GpuPlan = PlanTest;
using SlowGpuPlan = PlanTest;

TEST_F(GpuPlan, IsWhatTheRunThenHolds) { expect_true_plans("cuda", std::string(kEmulated), 0, 9); }
// In this sample, one rank needs the most workspace and another the most activations.
TEST_F(GpuPlan, HasRoomForTheRecordsOfEveryRank) { expect_true_plans("cuda", std::string(kEmulated), 42, 1); }
TEST_F(SlowGpuPlan, IsWhatTheRunThenHolds) { expect_true_plans("cuda", std::string(kEmulated), 9, 45); }

TEST_F(GpuCommand, TracesItsStreamsAndItsHostsUpdate) {
  const Result result = train_with(kEmulated, 2, "--out run --offload cpu --trace trace.json");
  EXPECT_TRUE(logged(result, {"exposed communication", "exposed offload", "finished"}));
  const std::string trace = file_contents(folder() / "trace.json");
  for (const char* row : {"compute", "gather", "reduce", "upload", "download", "host update"}) {
    EXPECT_NE(trace.find(fmt::format(R"({{"name":"{}"}})", row)), std::string::npos) << row;
  }
  for (const auto& event : nlohmann::json::parse(trace).at("traceEvents").get<std::vector<nlohmann::json>>()) {
    EXPECT_GE(event.value("dur", 0.0), 0) << event;
  }
}

TEST_F(GpuCommand, ResumesUnderEachOffloadAndFollowsTheCpu) {
  ASSERT_TRUE(succeeded(train_with("", kNoLauncher, "--device cpu --out cpu")));
  ASSERT_TRUE(succeeded(train_with(kEmulated, 2, "--out gpu --offload cpu --recompute --stop-after 1")));
  ASSERT_TRUE(succeeded(train_with(kEmulated, 2, "--out gpu --offload disk --shard-size 1 --resume --stop-after 2")));
  EXPECT_TRUE(logged(train_with(kEmulated, kNoLauncher, "--out gpu --resume"), {"cuda:0", "resumed from step 2"}));
  const double loss = metrics("cpu")[2]["loss"];
  EXPECT_NEAR(metrics("gpu")[2]["loss"].get<double>(), loss, 1e-5 * loss);
}

TEST_F(GpuCommand, UsesNcclWhereRanksSeeOnlyTheirOwnGpuOrClaimTheirOwnHost) {
  for (const auto& [variable, gpus] : {std::pair("CUDA_VISIBLE_DEVICES", 2), std::pair("NCCL_HOSTID", 1)}) {
    const std::string train =
        fmt::format("train --model tiny --data text.txt --steps 2 --device cuda --out {}", variable);
    const Result result = fsdp_on_unlike_ranks(train, {.variables = fmt::format("{}=1", variable)},
                                               fmt::format("{}FSDP_EMULATOR_GPUS={} {}=0", kEmulated, gpus, variable));
    EXPECT_TRUE(succeeded(result));
    EXPECT_FALSE(mentions(result, "share a GPU")) << result.log;
  }
}

TEST_F(GpuCommand, SelftestPassesEveryKernelAndCollective) {
  const Result result = fsdp(3, "selftest --device cuda --rows 64 --repeats 1", std::string(kEmulated));
  ASSERT_TRUE(succeeded(result)) << result.output;
  for (const char* shown : {"3 ranks, the first on cuda:0", "batch_norm backward", "reduce_scatter", "checks passed"}) {
    EXPECT_NE(result.output.find(shown), std::string::npos) << result.output;
  }
}

TEST_F(GpuCommand, RunningOutOfDeviceMemoryIsOneError) {
  const std::string prefix = fmt::format("{}FSDP_EMULATOR_MEMORY_BYTES=200000", kEmulated);
  EXPECT_TRUE(failed_once(fsdp(2, "eval --model tiny --data text.txt", prefix),
                          {"out of memory on cuda:", "of parameters", "Another process", "nvidia-smi"}));
}

/// With CUDA's own libraries, on a machine with or without a driver.
TEST_F(GpuCommand, WithoutAGpuCudaIsOneErrorAndAutoSaysWhyItTookTheCpu) {
  for (const char* plugin : {"", FSDP_REAL_PLUGIN}) {
    const std::string prefix = fmt::format("env CUDA_VISIBLE_DEVICES= FSDP_CUDA_PLUGIN='{}'", plugin);
    EXPECT_TRUE(failed_once(train_with(prefix, 2, "--device cuda --out run"), {"on a GPU: no ", "--device cpu"}));
    const Result result = train_with(prefix, kNoLauncher, "--out run --overwrite");
    EXPECT_TRUE(succeeded(result));
    EXPECT_TRUE(mentions(result, "computing on the CPU: no ")) << result.log;
  }
}

/// Runs the command beside a stand-in for NVIDIA's driver, which is too old for the real module.
class GpuCommandWithOldDriver : public GpuCommand {
 protected:
  std::string with(int gpus, std::string_view plugin) const {
    return fmt::format(
        "env -u CUDA_VISIBLE_DEVICES LD_LIBRARY_PATH='{}':\"$LD_LIBRARY_PATH\" FSDP_TEST_DRIVER_GPUS={} "
        "FSDP_CUDA_PLUGIN='{}'",
        FSDP_DRIVER_STAND_IN_FOLDER, gpus, plugin);
  }
};

TEST_F(GpuCommandWithOldDriver, AGpuThatCannotBeUsedIsOneErrorUnderAuto) {
  EXPECT_TRUE(failed_once(train_with(with(1, FSDP_REAL_PLUGIN), 2, "--out run"),
                          {"cannot be used", "supports CUDA 11.4", "update the driver", "--device cpu"}));
  EXPECT_TRUE(failed_once(train_with(with(1, "gone.so"), kNoLauncher, "--out run"),
                          {"cannot be used", "cannot be loaded", "gone.so", "--device cpu"}));
  EXPECT_TRUE(succeeded(train_with(with(1, FSDP_REAL_PLUGIN), kNoLauncher, "--device cpu --out run")));
}

TEST_F(GpuCommandWithOldDriver, AutoTakesTheCpuIfThereIsNoGpuOrItIsHidden) {
  for (const std::string& prefix : {with(0, FSDP_REAL_PLUGIN), with(1, "gone.so") + " CUDA_VISIBLE_DEVICES="}) {
    EXPECT_TRUE(logged(train_with(prefix, kNoLauncher, "--out run --overwrite"), {"computing on the CPU", "finished"}));
  }
}

TEST_F(GpuCommand, OneRankWithoutAGpuMovesAllToTheCpuWithAWarning) {
  const Result result = fsdp_on_unlike_ranks("train --model tiny --data text.txt --steps 2 --out run",
                                             {.variables = "CUDA_VISIBLE_DEVICES="}, std::string(kEmulated));
  EXPECT_TRUE(logged(result, {"though some ranks have a GPU: on rank 1, no GPU is visible", "2 ranks on cpu"}));
}

TEST_F(GpuCommand, FindsItsPluginOnceThereIsADriver) {
  std::filesystem::create_symlink(FSDP_FOREIGN_LIBRARY, folder() / "libcuda.so.1");
  const std::string prefix = "env -u FSDP_CUDA_PLUGIN LD_DEBUG=files LD_LIBRARY_PATH=\".:$LD_LIBRARY_PATH\"";
  EXPECT_TRUE(mentions(train_with(prefix, kNoLauncher, "--out auto"), "lib/fsdp/libfsdp_cuda.so"));
  const Result on_cpu = train_with(prefix, kNoLauncher, "--device cpu --out cpu");
  EXPECT_TRUE(succeeded(on_cpu));
  EXPECT_FALSE(mentions(on_cpu, "file=libcu") || mentions(on_cpu, "libfsdp_cuda"));
}

}  // namespace
}  // namespace fsdp::test
