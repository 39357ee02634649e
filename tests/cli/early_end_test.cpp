// Whatever ends a run early, its last good state is on the disk, or it was refused before step 1.
#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include <csignal>
#include <random>
#include <thread>

#include "sharding/checkpoint/series.h"
#include "tests/cli/command.h"
#include "tests/data/image_files.h"

namespace fsdp::test {
namespace {

namespace fs = std::filesystem;

class EarlyEnd : public CommandTest {
 protected:
  /// Its rate does not depend on its length, so it can be finished at any step.
  static std::string endless() {
    return std::string(kTrain) + "--steps 1000000 --schedule constant --global-batch 4 --micro-batch 2 ";
  }

  std::vector<int64_t> saved_steps() const { return CheckpointSeries(folder() / "run/checkpoints").steps(); }

  void expect_resumes_to_unbroken_run() const {
    ASSERT_FALSE(saved_steps().empty());
    const std::string steps = fmt::format("--steps {} ", saved_steps().back() + 1);
    ASSERT_TRUE(succeeded(fsdp(kNoLauncher, "train --out run --resume " + steps)));
    ASSERT_TRUE(succeeded(fsdp(kNoLauncher, endless() + steps + "--out whole --overwrite")));
    EXPECT_TRUE(weights("run") == weights("whole"));
  }

  /// Each round ends a job at a random moment, from its start to its model, and then resumes it.
  void survive_random_ends(int rounds) const {
    const std::string run = std::string(kTrain) + "--steps 40 --global-batch 4 --micro-batch 2 --dropout 0.1 ";
    const auto started = std::chrono::steady_clock::now();
    ASSERT_TRUE(succeeded(fsdp(kNoLauncher, run + "--out whole")));
    const auto length = std::chrono::steady_clock::now() - started;
    ASSERT_TRUE(succeeded(fsdp(kNoLauncher, run + "--out earlier --seed 1 --save-every 10")));
    const std::array planted{"run/notes", "run/model/.git/HEAD", "run/checkpoints/notes", "run/tensorboard/notes"};
    constexpr int kFullDisk = 0;
    constexpr std::array kEnds{SIGTERM, kFullDisk, SIGINT, SIGKILL};
    std::mt19937 generator(11);
    for (int round = 0; round < rounds; ++round) {
      const int end = kEnds[round % kEnds.size()];
      const int ranks = generator() % 4 == 0 ? 2 : kNoLauncher;
      const bool overwrites = generator() % 2 == 0;
      const char* saves = std::array{"", "--save-every 1 --keep 1", "--save-interval 0.01s"}[generator() % 3];
      SCOPED_TRACE(fmt::format("round {}: signal {} on {} ranks, {} {}", round, end, ranks, saves, overwrites));
      fs::remove_all(folder() / "run");
      if (overwrites) fs::copy(folder() / "earlier", folder() / "run", fs::copy_options::recursive);
      for (const char* name : planted) folder().write(name, name);

      RunningJob job(folder().path(), ranks, run + saves + (overwrites ? " --overwrite" : ""));
      ASSERT_TRUE(job.await("epochs over")) << job.wait().log;
      std::this_thread::sleep_for(length * (generator() % 1000) / 1000);
      const int victim = ranks == 2 ? static_cast<int>(generator() % 2) : 0;
      end == kFullDisk ? job.limit_file_size(victim, 4096) : job.signal_rank(victim, end);
      const Result ended = job.wait();
      if (end == SIGTERM || end == SIGINT) {
        const bool stopped = ended.status == 128 + end && logged(ended, {"which is saved"});
        ASSERT_TRUE(stopped || logged(ended, {"finished in"})) << ended.status << ended.log;
      }

      // A job that had committed nothing has left the earlier run, whole.
      const Result resumed = fsdp(kNoLauncher, "train --out run --resume");
      ASSERT_TRUE(succeeded(resumed)) << ended.log;
      EXPECT_EQ(resumed.log.find("warning"), std::string::npos) << resumed.log;
      const bool kept_earlier =
          overwrites && (end == SIGKILL || end == kFullDisk) && weights("run") == weights("earlier");
      ASSERT_TRUE(kept_earlier || weights("run") == weights("whole")) << ended.log << resumed.log;
      if (end != kFullDisk) {
        EXPECT_EQ(metrics("run").size(), 40);
      }
      for (const char* name : planted) ASSERT_EQ(file_contents(folder() / name), name);
    }
  }
};

using SlowEarlyEnd = EarlyEnd;

TEST_F(EarlyEnd, SignalsAndFullDisksAtRandomMomentsLoseNothing) { survive_random_ends(4); }
TEST_F(SlowEarlyEnd, TwoHundredSignalsAndFullDisksAtRandomMomentsLoseNothing) { survive_random_ends(200); }

TEST_F(EarlyEnd, ATerminationSignalToAnyRankSavesAndStopsWithItsStatus) {
  for (const auto& [signal, ranks] : {std::pair(SIGTERM, 2),
                                      {SIGINT, kNoLauncher},
                                      {SIGHUP, kNoLauncher},
                                      {SIGUSR2, kNoLauncher},
                                      {SIGXCPU, kNoLauncher}}) {
    fs::remove_all(folder() / "run");
    RunningJob job(folder().path(), ranks, endless(), "env --default-signal=HUP");
    ASSERT_TRUE(job.await("tokens/s")) << job.wait().log;
    job.signal_rank(ranks == 2 ? 1 : 0, signal);
    const Result result = job.wait();
    EXPECT_EQ(result.status, 128 + signal) << result.log;
    EXPECT_EQ(saved_steps(), std::vector<int64_t>{std::ssize(metrics("run"))});
  }
  expect_resumes_to_unbroken_run();
}

TEST_F(EarlyEnd, TheClockSavesARunThatMpirunThenKills) {
  RunningJob job(folder().path(), 2, endless() + "--save-interval 0.05s");
  ASSERT_TRUE(job.poll_until([&] { return !saved_steps().empty(); })) << job.wait().log;
  job.signal_launcher(SIGTERM);
  job.wait();
  expect_resumes_to_unbroken_run();
  EXPECT_TRUE(failed_once(train(kNoLauncher, "--save-interval 30"), {"such as 90s, 30m or 2h"}));
}

TEST_F(EarlyEnd, ASecondInterruptQuitsWithoutWaitingForTheStep) {
  RunningJob job(folder().path(), kNoLauncher, endless() + "--global-batch 4000000 --micro-batch 64");
  ASSERT_TRUE(job.await("epochs over")) << job.wait().log;
  job.signal_rank(0, SIGINT);
  ASSERT_TRUE(job.await("Ctrl-C again"));
  std::this_thread::sleep_for(std::chrono::milliseconds(150));  // One that comes sooner is taken for an echo.
  job.signal_rank(0, SIGINT);
  EXPECT_EQ(job.wait().status, 128 + SIGINT);
  EXPECT_TRUE(saved_steps().empty());
}

TEST_F(EarlyEnd, AHangUpUnderNohupDoesNotEndTheRun) {
  RunningJob job(folder().path(), kNoLauncher, endless(), "nohup");
  ASSERT_TRUE(job.await("tokens/s")) << job.wait().log;
  job.signal_rank(0, SIGHUP);
  const auto logged_bytes = [&] { return fs::file_size(folder() / "run/metrics.jsonl"); };
  ASSERT_TRUE(job.poll_until([&, before = logged_bytes()] { return logged_bytes() > before + 1000; }))
      << job.wait().log;
  job.signal_rank(0, SIGUSR1);
  EXPECT_TRUE(succeeded(job.wait()));
}

TEST_F(EarlyEnd, ALogThatIsClosedOrHasNoReaderCostsNothing) {
  ASSERT_TRUE(succeeded(train(kNoLauncher, "--out whole")));
  for (const char* streams : {"<&- >&- 2>&-", "2>&1 | true"}) {
    fs::remove_all(folder() / "run");
    ASSERT_TRUE(succeeded(launch(fmt::format(R"(sh -c '"$0" "$@" {}')", streams), kTrain)));
    EXPECT_TRUE(weights("run") == weights("whole")) << streams;
    EXPECT_EQ(metrics("run").size(), 3);
    EXPECT_TRUE(fs::is_empty(folder() / "run/.lock"));
  }
}

TEST_F(EarlyEnd, ALossThatIsNotFiniteSavesTheStateBeforeIt) {
  const std::string run = "--optimizer sgd --lr 1e30 --clip 0 --schedule constant ";
  ASSERT_TRUE(succeeded(train(2, run + "--steps 1 --out first")));
  EXPECT_TRUE(failed_once(train(2, run), {"diverged at step 2", "run/diverged/step-1"}));
  EXPECT_TRUE(logged(fsdp(kNoLauncher, "export run kept/model"), {"warning: the run diverged"}));
  EXPECT_TRUE(weights("kept") == weights("first"));
  EXPECT_TRUE(failed_once(train(2, run + "--steps 1 --val-fraction 0.2 --out last"), {"last/diverged/step-1"}));
}

TEST_F(EarlyEnd, ADamagedTrainingImageSavesTheStepBeforeIt) {
  for (int i = 0; i < 128; ++i) {
    const auto shade = static_cast<uint8_t>(i);
    folder().write(fmt::format("pets/{}/{:03}.jpg", i < 64 ? "cat" : "dog", i), jpeg(plain(8, 8, {shade, 9, 0})));
  }
  const std::string run = "--model resnet8 --data pets --image-size 8 --no-shuffle --global-batch 8 --micro-batch 2 ";
  ASSERT_TRUE(succeeded(train(2, run + "--out whole")));
  // Its scan names a component that the frame lacks, and only every other file is decoded at the start. It comes in the
  // second pass of step 3, when the first has changed batch norm's statistics.
  const std::string sound = file_contents(folder() / "pets/cat/023.jpg");
  folder().write("pets/cat/023.jpg", std::string(sound).replace(sound.find("\xff\xda") + 5, 1, "\x77"));
  EXPECT_TRUE(failed_once(train(2, run), {"pets/cat/023.jpg", "Step 2 is saved", "--resume"}));
  folder().write("pets/cat/023.jpg", sound);
  ASSERT_TRUE(succeeded(fsdp(2, "train --out run --resume")));
  EXPECT_TRUE(weights("run") == weights("whole"));
}

TEST_F(EarlyEnd, SavesAndMetricsThatFailDoNotCostTheModel) {
  // The limit is 125 KiB to a file: more than the model, and less than a checkpoint or the metrics.
  const std::string run = std::string(kTrain) + "--steps 1200 --global-batch 1 --seq-len 2 ";
  const Result result = fsdp(kNoLauncher, run + "--save-every 400", "ulimit -f 250 &&");
  ASSERT_TRUE(succeeded(result));
  EXPECT_TRUE(
      logged(result, {"step 400 could not be saved", "step 1200 could not be saved", "metrics may lack steps"}));
  ASSERT_TRUE(succeeded(fsdp(kNoLauncher, run + "--out whole")));
  EXPECT_TRUE(weights("run") == weights("whole"));
}

TEST_F(EarlyEnd, AModelThatCannotBeWrittenLeavesACheckpoint) {
  EXPECT_TRUE(failed_once(train(2, "--steps 1 --optimizer sgd --lr 1e8 --clip 0 --export-dtype fp16"),
                          {"too large for fp16", "Step 1 is saved"}));
  EXPECT_TRUE(logged(fsdp(kNoLauncher, "train --out run --resume --export-dtype fp32"), {"finished in"}));
}

TEST_F(EarlyEnd, AModelOfTooManyFilesIsRefusedBeforeStepOne) {
  folder().write(
      "deep/config.json",
      R"({"model_type": "gpt2", "n_layer": 80, "n_head": 1, "n_embd": 2, "n_positions": 4, "vocab_size": 256})");
  EXPECT_TRUE(failed_once(train(kNoLauncher, "--model deep --max-file-size 1"), {"past the limit of 900"}));
  EXPECT_FALSE(fs::exists(folder() / "run/metrics.jsonl"));
}

/// Runs on a small file system of its own. The model takes about 120 KiB there, and a checkpoint about 300.
class SmallDisk : public CommandTest {
 protected:
  void SetUp() override {
    make_folder(folder() / "disk");
    const Result probe = launch(with_disk(100, ""), "--version");
    if (probe.status != 0) GTEST_SKIP() << "this machine lets no user mount a file system: " << probe.log;
  }

  /// `beside` runs while the command does. Afterwards the disk's contents are in copy/.
  static std::string with_disk(int kib, std::string_view beside) {
    return fmt::format(
        R"(unshare -Urm sh -c 'mount -t tmpfs -o size={}k none disk || exit; {{ :; {} }} & "$0" "$@"; status=$?; )"
        R"(cp -rT disk copy; exit $status')",
        kib, beside);
  }
  Result train_on_disk(int kib, const std::string& arguments, std::string_view beside = "") const {
    fs::remove_all(folder() / "copy");
    return launch(with_disk(kib, beside), kTrain + ("--out disk/run " + arguments));
  }
};

TEST_F(SmallDisk, ARunIsRefusedUnlessAllThatItWillWriteFits) {
  for (const auto& [kib, arguments, cause] : {std::tuple(60, "", "the model will need"),
                                              {250, "--resume", "1 more checkpoint"},
                                              {800, "--save-every 1 --keep 2", "3 more checkpoints"}}) {
    EXPECT_TRUE(failed_once(train_on_disk(kib, arguments), {cause, "Free some space"}));
    EXPECT_FALSE(fs::exists(folder() / "copy/run/metrics.jsonl"));
  }
  EXPECT_TRUE(logged(train_on_disk(250, ""), {"not for a checkpoint", "finished in"}));
  const Result fits = train_on_disk(800, "--save-every 1 --keep 1");
  EXPECT_TRUE(succeeded(fits));
  EXPECT_EQ(fits.log.find("warning"), std::string::npos) << fits.log;
}

TEST_F(SmallDisk, ADiskThatFillsDuringTheRunStillTakesItsModelAndItsCheckpoint) {
  const std::string run = "--steps 600 --global-batch 2 ";
  constexpr std::string_view kFill =
      "for i in $(seq 9000); do test -s disk/run/metrics.jsonl && break; sleep 0.005; done; "
      "cat /dev/zero >disk/filler;";
  ASSERT_TRUE(succeeded(train(kNoLauncher, run + "--out whole")));
  ASSERT_TRUE(succeeded(train_on_disk(2000, run, kFill)));
  EXPECT_TRUE(weights("copy/run") == weights("whole"));
  ASSERT_TRUE(succeeded(train_on_disk(2000, run + "--stop-after 599", kFill)));
  ASSERT_TRUE(logged(fsdp(kNoLauncher, "train --out copy/run --resume"), {"resumed from step 599"}));
  EXPECT_TRUE(weights("copy/run") == weights("whole"));
}

}  // namespace
}  // namespace fsdp::test
