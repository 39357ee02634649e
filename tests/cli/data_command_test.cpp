// What the commands train on and score, given data as users have it.
#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "tests/cli/command.h"

namespace fsdp::test {
namespace {

class DataCommand : public CommandTest {
 protected:
  static constexpr const char* kOneEpoch = "train --model tiny --out run --threads 1 --device cpu --dropout 0 ";

  static std::string pairs(int first, int count, std::string_view prompt = "q") {
    std::string lines;
    for (int i = first; i < first + count; ++i) {
      lines += fmt::format(R"({{"prompt": "{}", "completion": "{}"}}{})", prompt, i * i, '\n');
    }
    return lines;
  }

  nlohmann::json score(int ranks, const std::string& arguments) const {
    const Result result = fsdp(ranks, "eval --json --threads 1 --device cpu --model tiny " + arguments);
    EXPECT_TRUE(succeeded(result));
    return nlohmann::json::parse(result.output);
  }
};

TEST_F(DataCommand, RepeatedDataIsAllTrainedOnAndOtherOptionsCannotBeRepeated) {
  folder().write("a.jsonl", pairs(0, 5));
  folder().write("b.jsonl", pairs(5, 4));
  folder().write("both.jsonl", pairs(0, 9));
  folder().write("both.toml", "data = ['a.jsonl', 'b.jsonl']");
  ASSERT_TRUE(succeeded(train(kNoLauncher, "--data both.jsonl --out joined")));
  EXPECT_TRUE(logged(train(kNoLauncher, "--data a.jsonl --data=b.jsonl"), {"read a.jsonl as", "read b.jsonl as"}));
  EXPECT_TRUE(weights("run") == weights("joined"));
  EXPECT_EQ(score(kNoLauncher, "--config both.toml"), score(kNoLauncher, "--data both.jsonl"));
  for (const char* twice : {"--lr=0.1 --lr=0.2", "--recompute --recompute=false"}) {
    EXPECT_TRUE(failed_once(train(kNoLauncher, twice), {"more than once"}));
  }
}

TEST_F(DataCommand, AnEpochTakesEachSampleOnceOnAnyNumberOfRanks) {
  folder().write("all.jsonl", pairs(0, 17));
  folder().write("last.jsonl", pairs(16, 1));
  const std::string run = std::string(kOneEpoch) + "--data all.jsonl --no-shuffle --micro-batch 2 ";
  EXPECT_TRUE(logged(fsdp(kNoLauncher, run + "--lr 0 --out still"), {": 1 epoch over 17 samples"}));
  ASSERT_EQ(metrics("still").size(), 2);
  EXPECT_NEAR(metrics("still")[1]["loss"].get<double>(),
              score(kNoLauncher, "--model still/model --data last.jsonl")["loss"].get<double>(), 1e-6);

  ASSERT_TRUE(succeeded(fsdp(kNoLauncher, run + "--out whole")));
  ASSERT_TRUE(succeeded(fsdp(kNoLauncher, run + "--stop-after 1")));
  ASSERT_TRUE(succeeded(fsdp(3, run + "--resume")));
  EXPECT_TRUE(weights("run") == weights("whole"));
}

TEST_F(DataCommand, RecordsWithoutTargetsTakeNoPlaceInAStep) {
  folder().write("few.jsonl", pairs(0, 2));
  folder().write("many.jsonl", pairs(0, 9, "a prompt past the context") + pairs(0, 2));
  EXPECT_TRUE(logged(train(kNoLauncher, "--data many.jsonl --global-batch 1"), {"9 are left with no target"}));
  ASSERT_TRUE(succeeded(train(kNoLauncher, "--data few.jsonl --global-batch 1 --out few")));
  EXPECT_TRUE(weights("run") == weights("few"));
}

TEST_F(DataCommand, TheDefaultLengthFollowsTheRecords) {
  folder().write(
      "long/config.json",
      R"({"model_type": "gpt2", "n_layer": 1, "n_head": 1, "n_embd": 8, "n_positions": 2048, "vocab_size": 256})");
  folder().write("long.jsonl", pairs(3, 1, std::string(1100, 'q')));
  EXPECT_TRUE(logged(fsdp(kNoLauncher, std::string(kOneEpoch) + "--model long --data long.jsonl"),
                     {"1 sample of up to 1101 tokens", "finished"}));
}

TEST_F(DataCommand, EvaluationScoresEveryTargetAndAShortTextIsOneSample) {
  folder().write("all.txt", "twelve bytes and five");
  folder().write("head.txt", "twelve bytes ");
  folder().write("tail.txt", " and five");
  const nlohmann::json all = score(3, "--data all.txt --micro-batch 1");
  EXPECT_EQ(all["targets"], 20);
  const auto loss = [&](const std::string& name) { return score(kNoLauncher, "--data " + name)["loss"].get<double>(); };
  EXPECT_NEAR(all["loss"].get<double>(), (12 * loss("head.txt") + 8 * loss("tail.txt")) / 20, 1e-6);
  EXPECT_TRUE(logged(train(kNoLauncher, "--data tail.txt"), {"1 sample of up to 8 tokens", "finished"}));
}

TEST_F(DataCommand, TrainingTakesTheEndOfAStreamToo) {
  folder().write("all.txt", "twelve bytes and five");
  EXPECT_TRUE(logged(fsdp(kNoLauncher, std::string(kOneEpoch) + "--data all.txt --lr 0"), {"over 2 samples"}));
  EXPECT_NEAR(metrics("run")[0]["loss"].get<double>(),
              score(kNoLauncher, "--model run/model --data all.txt")["loss"].get<double>(), 1e-6);
}

TEST_F(DataCommand, ALargeFileThatIsWrittenToSavesAndStopsTheRun) {
  const Path tokens = folder().write("tokens.bin", "");
  std::filesystem::resize_file(tokens, 65 << 20);  // Its zeros take no space, and are too many to be copied.
  RunningJob job(folder().path(), 2, std::string(kTrain) + "--data tokens.bin --steps 1000000");
  ASSERT_TRUE(job.await(" 1/1000000"));
  File(tokens, File::Mode::kUpdate).append("\1\1");
  EXPECT_TRUE(failed_once(job.wait(), {"tokens.bin was written to", "saved"}));
  EXPECT_TRUE(succeeded(fsdp(kNoLauncher, "export run kept")));
}

}  // namespace
}  // namespace fsdp::test
