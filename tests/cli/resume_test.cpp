// Runs that are stopped, killed, damaged and resumed, and ranks that fall silent.
#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include <csignal>
#include <random>
#include <thread>

#include "io/safetensors.h"
#include "sharding/checkpoint/series.h"
#include "tests/cli/command.h"

namespace fsdp::test {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;
using Steps = std::vector<int64_t>;

class Resume : public CommandTest {
 protected:
  static constexpr const char* kEndless = "--steps 1000000 --schedule constant --global-batch 4 --micro-batch 2 ";

  CheckpointSeries series() const { return CheckpointSeries(folder() / "run/checkpoints"); }

  /// The same weights, and the same metrics but for time and memory.
  void expect_same_run(const Path& other) const {
    EXPECT_TRUE(weights("run") == weights(other));
    std::array steps{metrics("run"), metrics(other)};
    for (json& run : steps) {
      for (json& step : run) step["step_ms"] = step["peak_bytes"] = 0;
    }
    EXPECT_TRUE(steps[0] == steps[1]) << json::diff(steps[0], steps[1]).dump().substr(0, 1000);
  }

  void finish_endless_run() const {
    const std::string end = fmt::format("{} --steps {} ", kEndless, series().steps().back() + 2);
    ASSERT_TRUE(succeeded(train(3, end + "--resume")));
    ASSERT_TRUE(succeeded(train(kNoLauncher, end + "--out whole")));
    expect_same_run("whole");
  }

  void survive_kills(int count) const {
    std::mt19937 generator(7);
    int64_t committed = 0;
    for (int round = 0; round < count; ++round) {
      RunningJob job(folder().path(), 2, fmt::format("{}{}--resume --save-every 1 --keep 1", kTrain, kEndless));
      ASSERT_TRUE(job.await("tokens/s")) << job.wait().log;
      std::this_thread::sleep_for(std::chrono::microseconds(generator() % 60'000));
      const Steps seen = series().steps();
      if (!seen.empty()) committed = seen.back();
      const unsigned victims = generator() % 3;
      if (victims != 0) job.signal_rank(0, SIGKILL);
      if (victims != 1) job.signal_rank(1, SIGKILL);
      const Result result = job.wait();
      ASSERT_GT(result.status, 0) << result.log;
      ASSERT_EQ(result.log.find("damaged"), std::string::npos) << result.log;

      const Steps left = series().steps();
      ASSERT_GE(left.empty() ? 0 : left.back(), committed) << "after kill " << round;
      for (const int64_t step : left) ASSERT_NO_THROW(Checkpoint(series().committed(step))) << "after kill " << round;
    }
    ASSERT_TRUE(succeeded(train(2, fmt::format("{}--resume --stop-after {}", kEndless, committed + 1))));
    finish_endless_run();
  }
};

using SlowResume = Resume;

TEST_F(Resume, OnFourThenThreeThenOneRankEndsWithTheBytesOfOneRun) {
  const std::string run = "--steps 12 --global-batch 20 --warmup 2 --dropout 0.1 --val-fraction 0.1 --eval-every 4 ";
  ASSERT_TRUE(succeeded(train(4, run + "--out whole")));
  EXPECT_FALSE(fs::exists(folder() / "whole/checkpoints"));
  ASSERT_TRUE(succeeded(train(4, run + "--resume --stop-after 3")));
  EXPECT_FALSE(fs::exists(folder() / "run/model"));
  EXPECT_TRUE(failed_once(train(2, run), {"unfinished run", "--resume"}));
  ASSERT_TRUE(succeeded(train(3, run + "--resume --stop-after 7 --save-every 2 --offload disk --recompute")));
  EXPECT_EQ(series().steps(), (Steps{6, 7}));
  EXPECT_TRUE(logged(train(kNoLauncher, run + "--resume --stop-after 7"), {"stopped at step 7"}));
  const Result last = train(kNoLauncher, run + "--resume --no-reshard");
  EXPECT_TRUE(logged(last, {"resumed from step 7", "finished"}));
  EXPECT_EQ(last.log.find("warning"), std::string::npos) << last.log;
  expect_same_run("whole");

  const Path notes = folder().write("run/model/README.md", "mine");
  EXPECT_TRUE(logged(train(2, run + "--resume --micro-batch 5"), {"finished already"}));
  EXPECT_TRUE(fs::exists(notes));
  expect_same_run("whole");
  ASSERT_TRUE(succeeded(train(kNoLauncher, "--overwrite --save-every 3")));
  EXPECT_EQ(series().steps(), Steps{3});
}

TEST_F(Resume, CountsEpochsInSamplesAndKeepsAsManyCheckpointsAsBefore) {
  // 80 of the 108 samples, and then 28 more.
  const std::string run = "train --model tiny --data text.txt --out run --device cpu ";
  ASSERT_TRUE(succeeded(fsdp(kNoLauncher, run + "--global-batch 20 --save-every 1 --keep 0 --stop-after 4")));
  ASSERT_TRUE(succeeded(fsdp(kNoLauncher, run + "--global-batch 10 --save-every 0 --resume")));
  EXPECT_EQ(series().steps(), (Steps{1, 2, 3, 4, 7}));

  fs::remove_all(series().folder());
  EXPECT_TRUE(failed_once(train(kNoLauncher, "--resume"), {"no checkpoint", "--overwrite"}));
}

TEST_F(Resume, KeepsTheLossScale) {
  const std::string run = "--steps 10 --global-batch 1 --seq-len 2 --param-dtype fp16 --reduce-dtype fp16 ";
  ASSERT_TRUE(succeeded(train(kNoLauncher, run + "--out whole")));
  const json steps = metrics("whole");
  EXPECT_TRUE(steps[0]["grad_norm"].is_null());
  EXPECT_EQ(steps[1]["loss_scale"], 32768);
  EXPECT_GT(steps[9]["grad_norm"], 0);
  ASSERT_TRUE(succeeded(train(kNoLauncher, run + "--stop-after 5")));
  ASSERT_TRUE(succeeded(train(2, run + "--resume")));
  expect_same_run("whole");
}

TEST_F(Resume, ARunThatFp16CannotHoldStopsAndKeepsItsCheckpointsAndItsLastWeights) {
  const std::string run = "--param-dtype fp16 --optimizer sgd --lr 1e7 --clip 0 ";
  EXPECT_TRUE(
      failed_once(train(kNoLauncher, run + "--steps 6 --out short"), {"last step, 6", "short/diverged/step-5"}));
  EXPECT_FALSE(fs::exists(folder() / "short/model"));
  EXPECT_TRUE(
      failed_once(train(2, run + "--steps 99 --save-every 1"), {"smallest loss scale", "bf16", "run/diverged/step-"}));
  EXPECT_LT(metrics("run").size(), 20);
  EXPECT_TRUE(metrics("run")[series().steps().back() - 1]["loss"].is_number());
  EXPECT_TRUE(succeeded(fsdp(kNoLauncher, "export run/diverged kept")));
  EXPECT_TRUE(failed_once(fsdp(kNoLauncher, "export run narrow --dtype fp16"), {"too large for fp16"}));
  EXPECT_FALSE(fs::exists(folder() / "narrow"));
}

TEST_F(Resume, RefusesAnotherRunAndWarnsOfOtherSettings) {
  ASSERT_TRUE(succeeded(train(kNoLauncher, "--stop-after 2")));
  folder().write("edited.txt", file_contents(folder() / "text.txt").replace(700, 1, "!"));
  folder().write(
      "heads/config.json",
      R"({"model_type": "gpt2", "n_layer": 2, "n_head": 1, "n_embd": 22, "n_positions": 12, "vocab_size": 256})");
  for (const std::string change : {"--seed 1", "--val-fraction 0.5", "--data edited.txt", "--model heads",
                                   "--optimizer sgd", "--freeze '*wpe*'"}) {
    EXPECT_TRUE(
        failed_once(train(kNoLauncher, "--resume " + change), {"another run", change.substr(0, change.find(' '))}));
  }
  EXPECT_TRUE(failed_once(train(kNoLauncher, "--resume --steps 1"), {"at step 2", "--steps"}));
  EXPECT_EQ(metrics("run").size(), 2);
  EXPECT_TRUE(
      logged(train(kNoLauncher, "--resume --lr 0.5"), {"warning", "--lr is '0.5' and was '0.001'", "finished"}));
}

TEST_F(Resume, FallsBackFromDamageAndFailsIfAllAreDamaged) {
  ASSERT_TRUE(succeeded(train(2, "--steps 6 --out whole")));
  ASSERT_TRUE(succeeded(train(2, "--steps 6 --save-every 2 --stop-after 4")));
  const Result listed = fsdp(kNoLauncher, "inspect run/checkpoints/step-4");
  ASSERT_TRUE(succeeded(listed));
  for (const char* shown :
       {"step 4", "transformer.wte.weight", "[256, 22]", "tied to lm_head.weight", "option/lr", "matches"}) {
    EXPECT_NE(listed.output.find(shown), std::string::npos) << shown << " is not in:\n" << listed.output;
  }

  const auto damage = [&](int64_t step) { fs::resize_file(series().committed(step) / part_name(1), 1000); };
  damage(4);
  EXPECT_TRUE(failed_once(fsdp(kNoLauncher, "inspect run"), {"step-4/rank-00001.safetensors"}));
  EXPECT_TRUE(failed_once(fsdp(kNoLauncher, "export run/checkpoints/step-4 out"), {"step-4/rank-00001.safetensors"}));
  EXPECT_FALSE(fs::exists(folder() / "out"));
  EXPECT_TRUE(logged(train(3, "--steps 6 --resume --micro-batch 8"),
                     {"warning", "step-4/rank-00001.safetensors", "resumed from step 2"}));
  expect_same_run("whole");

  for (const int64_t step : series().steps()) damage(step);
  EXPECT_TRUE(failed_once(train(2, "--steps 8 --resume"), {"no checkpoint", "step-6/rank-00001.safetensors"}));
  expect_same_run("whole");
}

TEST_F(Resume, AnExportIsTheRunsModel) {
  ASSERT_TRUE(succeeded(train(3, "--save-every 9")));
  ASSERT_TRUE(succeeded(fsdp(kNoLauncher, "export run/checkpoints/step-3 'my model'")));
  for (const auto& entry : fs::directory_iterator(folder() / "run/model")) {
    EXPECT_TRUE(file_contents(folder() / "my model" / entry.path().filename()) == file_contents(entry.path())) << entry;
  }
  EXPECT_TRUE(failed_once(fsdp(kNoLauncher, "export run 'my model'"), {"not empty"}));
  EXPECT_TRUE(failed_once(fsdp(kNoLauncher, "export tiny out"), {"not a checkpoint", "--save-every"}));

  ASSERT_TRUE(succeeded(fsdp(kNoLauncher, "export run split --dtype bf16 --max-file-size 20kB")));
  EXPECT_EQ(json::parse(file_contents(folder() / "split/config.json"))["dtype"], "bfloat16");
  const SafetensorsReader part(folder() / "split/model-00001-of-00002.safetensors");
  EXPECT_EQ(part.tensors().begin()->second.dtype, DType::kBFloat16);
  const auto loss = [&](const std::string& model) {
    return json::parse(fsdp(kNoLauncher, "eval --json --device cpu --data text.txt --model " + model).output)["loss"]
        .get<double>();
  };
  EXPECT_NEAR(loss("split"), loss("run/model"), 1e-2);
}

TEST_F(Resume, AStopThatCannotBeSavedFailsAndLeavesTheLastCheckpointAndNoStrayFile) {
  ASSERT_TRUE(succeeded(train(kNoLauncher, "--stop-after 1")));
  const std::string again = std::string(kTrain) + "--resume --save-every 1 --keep 1 --stop-after 2 ";
  EXPECT_TRUE(
      failed_once(fsdp(kNoLauncher, again, "ulimit -f 256 &&"), {"step 2 could not be saved", "Free some space"}));
  EXPECT_EQ(std::vector<Path>(fs::directory_iterator(series().folder()), {}), std::vector{series().committed(1)});
  EXPECT_TRUE(failed_once(fsdp(kNoLauncher, again + "--offload disk --offload-dir spill", "ulimit -f 64 &&"),
                          {"cannot offload", "spill"}));
  EXPECT_TRUE(fs::is_empty(folder() / "spill"));
}

TEST_F(Resume, Sigusr1SavesAndStopsAndASecondJobIsKeptOut) {
  RunningJob job(folder().path(), 2, std::string(kTrain) + kEndless);
  ASSERT_TRUE(job.await("tokens/s")) << job.wait().log;
  EXPECT_TRUE(failed_once(train(kNoLauncher, "--resume"), {"another job"}));
  job.signal_launcher(SIGUSR1);
  ASSERT_TRUE(succeeded(job.wait()));
  EXPECT_EQ(series().steps(), Steps{std::ssize(metrics("run"))});
  finish_endless_run();
}

TEST_F(Resume, SurvivesKillsAtRandomMoments) { survive_kills(3); }
TEST_F(SlowResume, SurvivesAHundredKillsAtRandomMoments) { survive_kills(100); }

using SilentRank = Resume;

TEST_F(SilentRank, OneThatIsStoppedIsNamedWithTheOperationAndTheStep) {
  RunningJob job(folder().path(), 3, fmt::format("{}{}--timeout 6", kTrain, kEndless));
  ASSERT_TRUE(job.await("tokens/s")) << job.wait().log;
  job.signal_rank(1, SIGSTOP);
  EXPECT_TRUE(failed_once(job.wait(), {"rank 1 did not answer", " at step "}));
}

TEST_F(SilentRank, OneThatIsKilledEndsTheJobWithoutTheTimeout) {
  RunningJob job(folder().path(), 3, fmt::format("{}{}--timeout 1000", kTrain, kEndless));
  ASSERT_TRUE(job.await("tokens/s")) << job.wait().log;
  job.signal_rank(2, SIGKILL);
  const Result result = job.wait();
  EXPECT_GT(result.status, 0);
  EXPECT_TRUE(logged(result, {"rank 2"}));
}

}  // namespace
}  // namespace fsdp::test
