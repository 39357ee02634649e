// What people bring from other trainers: their schedules, their options' names, and keeping the best step.
#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "tests/cli/command.h"

namespace fsdp::test {
namespace {

class HabitsTest : public CommandTest {
 protected:
  /// Validation on other letters improves while the model learns that letters are common, and then gets worse.
  HabitsTest() {
    std::string training, validation;
    for (int i = 0; i < 20; ++i) {
      training += "abcdefgh";
      validation += "hfdbgeca";
    }
    folder().write("forwards.txt", training);
    folder().write("shuffled.txt", validation);
  }

  static constexpr const char* kOverfit =
      "--data forwards.txt --val-data shuffled.txt --steps 40 --lr 0.03 --schedule constant --global-batch 4 "
      "--micro-batch 2 --dropout 0 --keep-best ";

  std::vector<double> rates(const std::string& options) const {
    EXPECT_TRUE(succeeded(train(kNoLauncher, "--overwrite --steps 10 --lr 0.008 " + options)));
    std::vector<double> thousandths;
    for (const auto& line : metrics("run")) thousandths.push_back(std::round(line.at("lr").get<double>() * 1e9) / 1e6);
    return thousandths;
  }

  double score(const std::string& model) const {
    const Result result =
        fsdp(kNoLauncher, "eval --device cpu --threads 1 --data shuffled.txt --json --model " + model);
    return nlohmann::json::parse(result.output).at("loss");
  }
};

TEST_F(HabitsTest, LinearAndWsdSchedulesTakeStepsOrShares) {
  using Rates = std::vector<double>;
  EXPECT_EQ(rates("--schedule linear --warmup 15%"), (Rates{4, 8, 8, 7, 6, 5, 4, 3, 2, 1}));
  EXPECT_EQ(rates("--schedule wsd"), (Rates{8, 8, 8, 8, 8, 8, 8, 8, 8, 4}));
  EXPECT_EQ(rates("--schedule wsd --warmup 2 --cooldown 40% --min-lr 0.004"), (Rates{4, 8, 8, 8, 8, 8, 8, 7, 6, 5}));
  EXPECT_TRUE(failed_once(train(kNoLauncher, "--overwrite --warmup 0.03"), {"--warmup", "such as 3%"}));
  EXPECT_TRUE(failed_once(train(kNoLauncher, "--overwrite --cooldown 2"), {"--cooldown", "--schedule wsd"}));
}

TEST_F(HabitsTest, OtherTrainersOptionsGetAPointerToOurs) {
  EXPECT_TRUE(failed_once(train(kNoLauncher, "--learning-rate 1e-4"), {"no option '--learning-rate'", "Give --lr."}));
  EXPECT_TRUE(failed_once(train(kNoLauncher, "--num_train_epochs=2"), {"Give --epochs."}));
  EXPECT_TRUE(failed_once(train(kNoLauncher, "--weight_decay 0"), {"Give --weight-decay."}));
  folder().write("trl.toml", "warmup_ratio = 0.03\n");
  EXPECT_TRUE(failed_once(train(kNoLauncher, "--config trl.toml"), {"trl.toml", "--warmup as a percentage"}));
}

TEST_F(HabitsTest, AGlobMeansTheSameWhetherOrNotTheShellExpandsIt) {
  for (const char* name : {"b", "a"}) folder().write(fmt::format("parts/{}.txt", name), name);
  for (const char* glob : {"parts/*.txt", "'parts/*.txt'", "parts"}) {
    EXPECT_EQ(fsdp(kNoLauncher, fmt::format("tokenize --data {} --model tiny --json", glob)).output,
              "{\"input_ids\": [97, 98]}\n")
        << glob;
  }
}

TEST_F(HabitsTest, RecordsKeepEveryRankBusyByDefaultAndAResumedRunKeepsTheirDivision) {
  std::string records;
  for (const int32_t length : random_ids(12, 10, 1))
    records += fmt::format(R"({{"text": "{:a>{}}"}}{})", "b", length + 2, '\n');
  folder().write("records.jsonl", records);
  const std::string job = "--data records.jsonl --global-batch 4 ";
  EXPECT_TRUE(logged(train(3, job + "--micro-batch 2 --out given"), {"only 2 of the 3 ranks"}));
  const Result whole = train(3, job + "--out whole");
  EXPECT_TRUE(logged(whole, {"packed micro-batches of 2", "finished"}));
  EXPECT_FALSE(logged(whole, {"warning"}));
  ASSERT_TRUE(succeeded(train(3, job + "--stop-after 1")));
  EXPECT_FALSE(logged(fsdp(2, "train --out run --resume"), {"warning"}));
  EXPECT_EQ(weights("run"), weights("whole"));
}

TEST_F(HabitsTest, KeepBestEndsWithTheWeightsOfTheLowestValidationLossAcrossAResume) {
  const Result whole = train(kNoLauncher, kOverfit);
  ASSERT_TRUE(succeeded(whole));
  const nlohmann::json lines = metrics("run");
  const auto best = std::ranges::min_element(lines, {}, [](const auto& line) { return line.value("val_loss", 1e9); });
  const double lowest = best->at("val_loss");
  ASSERT_LT(best->at("step"), 30);
  EXPECT_LT(lowest, lines.front().at("initial_val_loss"));
  EXPECT_TRUE(logged(whole, {"step  0/40  val_loss", fmt::format("that of step {},", best->at("step").get<int>())}));
  EXPECT_NEAR(score("run/model"), lowest, 1e-6);
  ASSERT_TRUE(succeeded(fsdp(kNoLauncher, "export run exported")));
  EXPECT_EQ(file_contents(folder() / "exported/model.safetensors"), weights("run"));

  ASSERT_TRUE(succeeded(train(2, std::string(kOverfit) + "--out broken --stop-after 30")));
  ASSERT_TRUE(succeeded(fsdp(3, "train --out broken --resume")));
  EXPECT_EQ(weights("broken"), weights("run"));

  // A kill can leave the best step ahead of the newest checkpoint. The job that goes on may take another course.
  ASSERT_TRUE(
      succeeded(train(kNoLauncher, std::string(kOverfit) + "--out killed --lr 1e-4 --eval-every 1 --stop-after 2")));
  std::filesystem::copy(folder() / "run/checkpoints.best", folder() / "killed/checkpoints.best",
                        std::filesystem::copy_options::recursive);
  EXPECT_TRUE(logged(fsdp(kNoLauncher, "train --out killed --resume --steps 3"), {"that of step 3,"}));

  // The last step is kept too, and the best of a run that is overwritten is not.
  ASSERT_TRUE(succeeded(fsdp(kNoLauncher, "train --out run --resume --keep-best=false")));
  EXPECT_NEAR(score("run/model"), lines.back().at("val_loss"), 1e-6);
  ASSERT_TRUE(succeeded(train(kNoLauncher, std::string(kOverfit) + "--overwrite --lr 1e-5 --steps 2")));
  EXPECT_NEAR(score("run/model"), metrics("run").back().at("val_loss"), 1e-6);
  EXPECT_TRUE(failed_once(train(kNoLauncher, "--out other --keep-best"), {"--keep-best", "--val-fraction"}));
}

TEST_F(HabitsTest, SettingsThatComeTooLateForAnyStepAreRefused) {
  ASSERT_TRUE(succeeded(train(kNoLauncher, "--val-fraction 0.1 --resume")));
  const std::string before = weights("run");
  const std::string resume = "train --out run --resume ";
  EXPECT_TRUE(failed_once(fsdp(2, resume + "--keep-best"), {"no best step", "--overwrite"}));
  EXPECT_TRUE(failed_once(fsdp(2, resume + "--lr 0.5"), {"would change nothing", "--lr is '0.5'", "--overwrite"}));
  EXPECT_TRUE(logged(fsdp(kNoLauncher, resume + "--threads 2"), {"finished already"}));
  EXPECT_EQ(weights("run"), before);
  EXPECT_TRUE(logged(fsdp(2, resume + "--keep-best --lr 0.002 --steps 5"), {"only among the steps to come"}));
}

}  // namespace
}  // namespace fsdp::test
