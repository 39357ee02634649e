// Jobs on two hosts, which are network namespaces.
#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include <csignal>

#include "tests/cli/command.h"

namespace fsdp::test {
namespace {

namespace fs = std::filesystem;

class TwoHosts : public CommandTest {
 protected:
  static constexpr const char* kBatches = "--global-batch 7 --micro-batch 1 ";

  void SetUp() override {
    constexpr int kNoNamespaces = 77;
    const Result probe = run_on_hosts("", "--version");
    if (probe.status == kNoNamespaces) GTEST_SKIP() << probe.log;
    ASSERT_TRUE(succeeded(probe));
  }

  Result run_on_hosts(const std::string& network, const std::string& arguments) const {
    return launch(fmt::format("env ASAN_OPTIONS=detect_leaks=0 '" FSDP_TWO_HOSTS "' {}", network), arguments);
  }
  Result train_on_hosts(const std::string& network, const std::string& arguments) const {
    return run_on_hosts("--ranks 2 " + network, fmt::format("{}{}{}", kTrain, kBatches, arguments));
  }
};

TEST_F(TwoHosts, WriteTheBytesOfOneHostAndWithHybridShardingItsLosses) {
  ASSERT_TRUE(succeeded(train(4, fmt::format("{} --out one", kBatches))));
  ASSERT_TRUE(succeeded(train_on_hosts("", "--out two")));
  EXPECT_TRUE(weights("two") == weights("one"));
  for (const int shard_size : {1, 2}) {
    ASSERT_TRUE(succeeded(train_on_hosts("", fmt::format("--out hybrid --overwrite --shard-size {}", shard_size))));
    for (const char* key : {"loss", "grad_norm"}) {
      const double expected = metrics("one")[2][key];
      EXPECT_NEAR(metrics("hybrid")[2][key].get<double>(), expected, 1e-6 * expected) << shard_size;
    }
  }
}

TEST_F(TwoHosts, SendEachGatheredShardAcrossOnce) {
  constexpr double kModelBytes = 4 * 10'844'160;
  ASSERT_TRUE(succeeded(run_on_hosts("--ranks 2 --count sent",
                                     "generate --model gpt-mini --prompt a --tokens 1 --device cpu --threads 1")));
  // The first host has half of the shards. Sent to each rank of the second, they would be the whole model.
  EXPECT_NEAR(std::stod(file_contents(folder() / "sent")), 0.52 * kModelBytes, 0.03 * kModelBytes);
}

TEST_F(TwoHosts, SendWhatThePlanSays) {
  for (const char* sharding : {"", "--shard-size 2", "--shard-size 1", "--shard-size 1 --reduce-dtype bf16"}) {
    const std::string job =
        fmt::format("--model gpt-nano --data text.txt --device cpu --threads 1 --global-batch 4 {}", sharding);
    const double planned =
        nlohmann::json::parse(fsdp(kNoLauncher, "plan --json --ranks 4 --hosts 2 " + job).output)["network_bytes"];
    const auto sent_in = [&](int steps) {
      EXPECT_TRUE(succeeded(run_on_hosts("--ranks 2 --count sent",
                                         fmt::format("train {} --out run --overwrite --steps {}", job, steps))));
      return std::stod(file_contents(folder() / "sent"));
    };
    // Two steps of two ranks, with the headers of TCP and of our chunks.
    EXPECT_NEAR((sent_in(3) - sent_in(1)) / 4, 1.03 * planned, 0.04 * planned) << sharding;
  }
}

TEST_F(TwoHosts, EndWhenTheLinkIsCutAndResume) {
  const std::string run = "--steps 300 --save-every 10 --timeout 5 --resume ";
  const Result cut = train_on_hosts("--cut-when run/checkpoints/step-10", run);
  // Both ranks of that host fall silent, and the moment of the cut decides which is missed first.
  EXPECT_TRUE(logged(cut, {"error: rank 2 did not answer"}) || logged(cut, {"error: rank 3 did not answer"}))
      << cut.log;
  EXPECT_TRUE(logged(cut, {"within the timeout", "the host second", "check the network"}));
  EXPECT_TRUE(cut.status == 1 || cut.status == 128 + SIGKILL) << cut.status;  // mpirun itself would wait on.
  EXPECT_TRUE(logged(train_on_hosts("", run + "--stop-after 40"), {"resumed from step"}));
  ASSERT_TRUE(succeeded(train(kNoLauncher, fmt::format("{}{} --out whole", kBatches, run))));
  ASSERT_TRUE(succeeded(train(kNoLauncher, kBatches + run)));
  EXPECT_TRUE(weights("run") == weights("whole"));
}

TEST_F(TwoHosts, FindOutAtTheStartThatTheyShareNoFileSystem) {
  fs::create_directory(folder() / "local");
  EXPECT_TRUE(failed_once(train_on_hosts("--apart local", "--out local/run --save-every 2"),
                          {"rank 2 does not see", "a file system that all ranks share"}));
  EXPECT_FALSE(fs::exists(folder() / "local/run/metrics.jsonl"));
  EXPECT_TRUE(logged(train_on_hosts("--apart local", "--out local/run"), {"warning: rank 2 does not see", "finished"}));
}

}  // namespace
}  // namespace fsdp::test
