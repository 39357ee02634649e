// What a run's folder records, which files in it a run may touch, and what --resume takes from it.
#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "sharding/checkpoint/series.h"
#include "tests/cli/command.h"

namespace fsdp::test {
namespace {

namespace fs = std::filesystem;

class RunsFolder : public CommandTest {
 protected:
  static constexpr const char* kDiverge = "--optimizer sgd --lr 1e30 --clip 0 ";

  Result resume(const std::string& arguments = "", int ranks = kNoLauncher) const {
    return fsdp(ranks, "train --out run --resume " + arguments);
  }
  std::vector<int64_t> saved_steps() const { return CheckpointSeries(folder() / "run/checkpoints").steps(); }
  std::string contents(const Path& name) const { return file_contents(folder() / name); }
  /// Writes files that hold their own names.
  void plant(const std::vector<std::string>& names) const {
    for (const std::string& name : names) folder().write(name, name);
  }
  void expect_intact(const std::vector<std::string>& names) const {
    for (const std::string& name : names) EXPECT_TRUE(fs::exists(folder() / name) && contents(name) == name) << name;
  }
};

TEST_F(RunsFolder, ResumingNeverReplacesAFinishedModelThatHasNoCheckpoint) {
  ASSERT_TRUE(succeeded(train(kNoLauncher, "")));
  const std::string model = weights("run");
  const std::string history = contents("run/metrics.jsonl");
  EXPECT_TRUE(failed_once(resume("--model gpt-nano", 2), {"another run", "--model"}));
  EXPECT_TRUE(failed_once(resume("--model run/model"), {"another run", "its weights"}));
  EXPECT_TRUE(failed_once(resume("--steps 5"), {"no checkpoint", "--model run/model", "--overwrite"}));
  const Result again = resume("", 2);
  EXPECT_TRUE(succeeded(again));
  EXPECT_TRUE(logged(again, {"finished already"}));
  folder().write("run/model/model.safetensors", "converted by hand");
  EXPECT_TRUE(failed_once(resume(), {"no checkpoint"}));
  folder().write("run/model/model.safetensors", model);
  fs::remove(folder() / "run/fsdp-run.json");
  EXPECT_TRUE(failed_once(train(kNoLauncher, "--resume"), {"no checkpoint"}));
  EXPECT_TRUE(weights("run") == model);
  EXPECT_EQ(contents("run/metrics.jsonl"), history);
}

TEST_F(RunsFolder, ResumingFromOtherWeightsIsRefusedButTheSameOnesMayMoveOrGo) {
  ASSERT_TRUE(succeeded(train(kNoLauncher, "--out first")));
  ASSERT_TRUE(succeeded(train(kNoLauncher, "--out second --seed 1")));
  ASSERT_TRUE(succeeded(train(kNoLauncher, "--model first/model --out whole")));
  ASSERT_TRUE(succeeded(train(kNoLauncher, "--model first/model --stop-after 1")));
  EXPECT_TRUE(failed_once(resume("--model second/model", 2), {"another run", "its weights"}));
  fs::rename(folder() / "first", folder() / "moved");
  EXPECT_TRUE(failed_once(resume(), {"first/model", "is gone", "--model"}));
  ASSERT_TRUE(succeeded(resume("--model moved/model --stop-after 2")));
  fs::remove(folder() / "moved/model/model.safetensors");
  ASSERT_TRUE(succeeded(resume()));
  EXPECT_TRUE(weights("run") == weights("whole"));
}

TEST_F(RunsFolder, ARunThatReplacedItsOwnStartingModelCanBeExtended) {
  ASSERT_TRUE(succeeded(train(kNoLauncher, "")));
  ASSERT_TRUE(succeeded(train(kNoLauncher, "--model run/model --overwrite --save-every 9")));
  EXPECT_TRUE(logged(resume("--steps 4"), {"resumed from step 3", "finished in"}));
}

TEST_F(RunsFolder, ResumingNeedsNoOtherOptionInAnyWorkingFolder) {
  folder().write("run.toml", "betas = [0.8, 0.9]\nfreeze = ['*.wpe.*', '*.h.0.ln_1.*']\n");
  const std::string options =
      "--config run.toml --steps 7 --lr 0.02 --min-lr 0.001 --warmup 2 --global-batch 5 --micro-batch 2 --seed 3 "
      "--seq-len 7 --dropout 0.2 --val-fraction 0.2 --eval-every 2 --save-every 3 --export-dtype bf16 ";
  ASSERT_TRUE(succeeded(train(kNoLauncher, options + "--out whole")));
  ASSERT_TRUE(succeeded(train(kNoLauncher, options + "--stop-after 2")));
  fs::remove(folder() / "run.toml");
  const Result resumed = fsdp(2, "train --out ../run --resume", "cd tiny &&");
  ASSERT_EQ(resumed.status, 0) << contents("tiny/.log");
  EXPECT_EQ(contents("tiny/.log").find("warning"), std::string::npos) << contents("tiny/.log");
  EXPECT_TRUE(weights("run") == weights("whole"));
  EXPECT_EQ(metrics("run")[3]["val_loss"], metrics("whole")[3]["val_loss"]);
  EXPECT_EQ(saved_steps(), (std::vector<int64_t>{6, 7}));
  EXPECT_TRUE(failed_once(fsdp(kNoLauncher, "train --out typo --resume"), {"no record", "--model and --data"}));
  EXPECT_FALSE(fs::exists(folder() / "typo"));
}

TEST_F(RunsFolder, ACheckpointWithoutARecordResumesWithTheValuesThatItHolds) {
  const std::string options =
      "--steps 5 --optimizer sgd --momentum 0.5 --lr 0.02 --warmup 3 --global-batch 5 --micro-batch 2 --seed 3 "
      "--seq-len 7 ";
  ASSERT_TRUE(succeeded(train(kNoLauncher, options + "--out whole")));
  ASSERT_TRUE(succeeded(train(kNoLauncher, options + "--stop-after 2")));
  fs::remove(folder() / "run/fsdp-run.json");
  EXPECT_TRUE(failed_once(resume(), {"no record", "--model and --data"}));
  ASSERT_TRUE(succeeded(resume("--model tiny --data text.txt --threads 1 --device cpu --stop-after 3", 2)));
  ASSERT_TRUE(succeeded(resume()));
  EXPECT_TRUE(weights("run") == weights("whole"));
}

TEST_F(RunsFolder, ResumingWritesAgainWhatIsMissingFromTheModel) {
  for (const char* saves : {"--save-every 9", "--overwrite"}) {
    ASSERT_TRUE(succeeded(train(kNoLauncher, saves)));
    for (const char* name : {"run/model/tokenizer.json", "run/model/model.safetensors"}) {
      const std::string before = contents(name);
      fs::remove(folder() / name);
      ASSERT_TRUE(succeeded(resume()));
      EXPECT_TRUE(contents(name) == before) << name << " with " << saves;
    }
  }
}

TEST_F(RunsFolder, ResumingOnOtherThreadsAnnouncesThatBitsMayChange) {
  ASSERT_TRUE(succeeded(train(kNoLauncher, "--stop-after 1")));
  EXPECT_TRUE(logged(resume("--threads 2"), {"--threads is '2' and was '1'", "bits of an unbroken run", "finished"}));
}

TEST_F(RunsFolder, FilesPutInItSurviveAnExtensionAndAnOverwrite) {
  ASSERT_TRUE(succeeded(train(kNoLauncher, "--save-every 1 --max-file-size 40kB")));
  const std::vector<std::string> mine{"run/model/.git/HEAD",
                                      "run/model/README.md",
                                      "run/checkpoints/notes.txt",
                                      "run/checkpoints/step-2/eval/scores.json",
                                      "run/checkpoints/step-3/best",
                                      "run/tensorboard/events.out.tfevents.1.mine",
                                      "run/.lock"};
  plant(mine);
  fs::copy(folder() / "text.txt", folder() / "run/model/text.txt");
  ASSERT_TRUE(succeeded(resume("--steps 5 --max-file-size 1GB --data run/model/text.txt")));
  EXPECT_EQ(saved_steps(), (std::vector<int64_t>{4, 5}));
  EXPECT_FALSE(fs::exists(folder() / "run/checkpoints/step-2" / part_name(0)));
  EXPECT_FALSE(fs::exists(folder() / "run/model/model-00001-of-00002.safetensors"));

  // The new run's checkpoints take the names of folders that hold the planted files.
  ASSERT_TRUE(succeeded(train(2, "--overwrite --save-every 2")));
  EXPECT_EQ(saved_steps(), (std::vector<int64_t>{2, 3}));
  EXPECT_TRUE(succeeded(fsdp(kNoLauncher, "inspect run/checkpoints/step-2")));
  expect_intact(mine);
  EXPECT_EQ(contents("run/model/text.txt"), contents("text.txt"));
  ASSERT_TRUE(succeeded(train(2, "--out whole")));
  EXPECT_TRUE(weights("run") == weights("whole"));
}

TEST_F(RunsFolder, WhatNoRunWroteIsRefusedIfItHasANameThatARunNeeds) {
  for (const std::string name : {"metrics.jsonl", "checkpoints/step-1/weights.pt", "checkpoints/saving-1/draft",
                                 "model/tokenizer.json", "model.partial/draft", "fsdp-run.json"}) {
    fs::remove_all(folder() / "run");
    plant({"run/" + name});
    EXPECT_TRUE(
        failed_once(train(kNoLauncher, "--overwrite --save-every 1"), {name.substr(0, name.find('/')), "Move it"}));
    expect_intact({"run/" + name});
  }
}

TEST_F(RunsFolder, AnEditedFileOfTheModelIsExportedAndIsReplacedOnlyByAnOverwrite) {
  ASSERT_TRUE(succeeded(train(kNoLauncher, "--save-every 9")));
  folder().write("run/model/chat_template.jinja", "mine");
  ASSERT_TRUE(succeeded(fsdp(kNoLauncher, "export run exported")));
  EXPECT_EQ(contents("exported/chat_template.jinja"), "mine");
  fs::remove(folder() / "run/model/chat_template.jinja");

  plant({"run/model/model.safetensors"});
  for (const char* steps : {"", "--steps 5"}) EXPECT_TRUE(failed_once(resume(steps, 2), {"has been changed", "Move"}));
  expect_intact({"run/model/model.safetensors"});
  fs::remove(folder() / "run/model/model.safetensors");
  EXPECT_TRUE(succeeded(resume("--steps 5")));

  plant({"run/model/tokenizer.json"});
  ASSERT_TRUE(succeeded(train(kNoLauncher, "--overwrite --stop-after 1")));
  EXPECT_TRUE(succeeded(resume()));
}

TEST_F(RunsFolder, ItMayNotBeAModelsFolder) {
  ASSERT_TRUE(succeeded(train(kNoLauncher, "")));
  EXPECT_TRUE(failed_once(train(kNoLauncher, "--model run/model --out run/model"), {"a model's folder", "--out"}));
}

TEST_F(RunsFolder, TheStateInWhichAnotherRunDivergedIsNotExported) {
  ASSERT_TRUE(failed_once(train(kNoLauncher, kDiverge), {"diverged at step 2"}));
  EXPECT_TRUE(succeeded(fsdp(kNoLauncher, "export run before")));
  ASSERT_TRUE(succeeded(train(kNoLauncher, "--seed 1")));
  fs::remove_all(folder() / "run/model");
  EXPECT_TRUE(failed_once(fsdp(kNoLauncher, "export run after"), {"not a checkpoint"}));
}

TEST_F(RunsFolder, ResumingOnOtherValidationDataIsAnnounced) {
  folder().write("valid.txt", "the quick brown fox");
  ASSERT_TRUE(succeeded(train(kNoLauncher, "--val-data valid.txt --stop-after 1")));
  folder().write("valid.txt", "a lazy dog");
  EXPECT_TRUE(logged(resume(), {"warning", "--val-data (its contents)", "finished in"}));
}

TEST_F(RunsFolder, ItMayNotLieInACheckpoint) {
  ASSERT_TRUE(succeeded(train(kNoLauncher, "--stop-after 1")));
  EXPECT_TRUE(failed_once(train(kNoLauncher, "--out run/checkpoints/step-1/next"), {"within the checkpoint"}));
  EXPECT_FALSE(fs::exists(folder() / "run/checkpoints/step-1/next"));
}

TEST_F(RunsFolder, AnOverwriteThatDivergesLeavesTheEarlierRunToGoOn) {
  ASSERT_TRUE(succeeded(train(kNoLauncher, "--steps 6 --out whole")));
  ASSERT_TRUE(succeeded(train(kNoLauncher, "--steps 6 --save-every 2 --stop-after 4")));
  for (const int ranks : {2, kNoLauncher}) {
    EXPECT_TRUE(
        failed_once(train(ranks, std::string(kDiverge) + "--overwrite --save-every 2"), {"diverged at step 2"}));
  }
  EXPECT_EQ(saved_steps(), (std::vector<int64_t>{2, 4}));
  ASSERT_TRUE(succeeded(resume()));
  EXPECT_TRUE(weights("run") == weights("whole"));
  ASSERT_EQ(metrics("run").size(), 6);
  EXPECT_EQ(metrics("run")[0]["lr"], metrics("whole")[0]["lr"]);

  ASSERT_TRUE(succeeded(train(kNoLauncher, "--overwrite --seed 1 --stop-after 1")));
  EXPECT_EQ(saved_steps(), std::vector<int64_t>{1});
  EXPECT_TRUE(weights("run") == weights("whole")) << "the old model stays until there is a new one";
  EXPECT_TRUE(logged(resume(), {"resumed from step 1", "finished in"}));
  ASSERT_TRUE(succeeded(train(kNoLauncher, "--overwrite")));
  EXPECT_TRUE(saved_steps().empty());
}

TEST_F(RunsFolder, AModelThatAKillLeftHalfInstalledIsCompleted) {
  ASSERT_TRUE(succeeded(train(kNoLauncher, "")));
  const std::string model = weights("run");
  make_folder(folder() / "run/model.partial");
  for (const char* name : {"config.json", "model.safetensors"})
    fs::rename(folder() / "run/model" / name, folder() / "run/model.partial" / name);
  folder().write("run/model/model.safetensors", "the earlier weights");
  nlohmann::json record = nlohmann::json::parse(contents("run/fsdp-run.json"));
  record["pending"]["model"] = true;
  folder().write("run/fsdp-run.json", record.dump());
  EXPECT_TRUE(logged(resume(), {"finished already"}));
  EXPECT_TRUE(weights("run") == model);
  EXPECT_FALSE(fs::exists(folder() / "run/model.partial"));
}

TEST_F(RunsFolder, AFinishedRunIsExportedWithoutACheckpoint) {
  ASSERT_TRUE(succeeded(train(kNoLauncher, "")));
  ASSERT_TRUE(succeeded(train(kNoLauncher, "--out saved --save-every 2")));
  plant({"run/model/notes.md"});
  ASSERT_TRUE(succeeded(fsdp(kNoLauncher, "export run half/model --dtype bf16")));
  ASSERT_TRUE(succeeded(fsdp(kNoLauncher, "export saved/checkpoints/step-3 expected/model --dtype bf16")));
  for (const auto& entry : fs::directory_iterator(folder() / "expected/model")) {
    EXPECT_TRUE(contents("half/model" / entry.path().filename()) == file_contents(entry.path())) << entry;
  }
  EXPECT_FALSE(fs::exists(folder() / "half/model/notes.md"));

  // Every bf16 value is also an fp32 one, so there and back changes nothing.
  ASSERT_TRUE(succeeded(fsdp(kNoLauncher, "export half/model wide --max-file-size 40kB")));
  ASSERT_TRUE(succeeded(fsdp(kNoLauncher, "export wide back/model --dtype bf16")));
  EXPECT_TRUE(weights("back") == weights("half"));

  fs::remove_all(folder() / "saved/checkpoints/step-3");
  ASSERT_TRUE(succeeded(fsdp(kNoLauncher, "export saved newest/model")));
  EXPECT_TRUE(weights("newest") == weights("saved")) << "the model is newer than the checkpoint of step 2";
}

}  // namespace
}  // namespace fsdp::test
