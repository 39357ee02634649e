// Each mistake must give one message and a failure, on any number of ranks, and must leave no half-written output.
#include <nlohmann/json.hpp>

#include "tests/cli/command.h"
#include "tests/data/token_files.h"

namespace fsdp::test {
namespace {

namespace fs = std::filesystem;

class BadInput : public CommandTest {
 protected:
  void expect_refused(int ranks, const std::string& arguments, const std::vector<std::string_view>& parts) const {
    EXPECT_TRUE(failed_once(train(ranks, arguments), parts)) << arguments;
    EXPECT_FALSE(fs::exists(folder() / "run")) << arguments;
  }
};

TEST_F(BadInput, Data) {
  folder().write("empty.txt", "");
  folder().write("short.txt", "a");
  std::vector<int32_t> tokens(900, 1);
  tokens[850] = 256;  // In the last rank's part.
  folder().write("tokens.bin", pack<uint16_t>(tokens));
  expect_refused(2, "--data missing.txt", {"missing.txt", "No such file"});
  expect_refused(3, "--data empty.txt", {"empty.txt", "empty"});
  expect_refused(2, "--data short.txt", {"short.txt", "needs two tokens"});
  expect_refused(3, "--data tokens.bin", {"rank 2", "token 256", "position 850", "vocabulary"});
  expect_refused(kNoLauncher, "--data tiny", {"tiny/config.json", "unclear what to learn"});
  expect_refused(kNoLauncher, "--val-data missing.txt", {"missing.txt"});
  expect_refused(kNoLauncher, "--val-fraction 0.0005", {"--val-fraction holds out", "too short"});
  expect_refused(2, "--seq-len 13", {"--seq-len 13", "context of 12"});
}

TEST_F(BadInput, Records) {
  folder().write("one.jsonl", R"({"prompt": "a long question", "completion": "yes"})");
  expect_refused(2, "--data one.jsonl", {"one.jsonl", "no target within --seq-len 12"});
  expect_refused(kNoLauncher, "--data one.jsonl --val-fraction 0.5", {"leaves for training", "no records"});
  std::string lines;
  for (int i = 0; i < 3000; ++i) lines += R"({"text": ")" + std::string(100, 'a') + "\"}\n";
  folder().write("cut.jsonl", lines + R"({"text": "a)");
  expect_refused(3, "--data cut.jsonl", {"cut.jsonl, line 3001", "not valid JSON"});
}

TEST_F(BadInput, Model) {
  ASSERT_TRUE(succeeded(train(kNoLauncher, "--out first")));
  expect_refused(2, "--model nowhere", {"'nowhere'", "gpt-nano"});
  expect_refused(kNoLauncher, "--model first", {"first/model"});

  fs::copy(folder() / "first/model", folder() / "subword");
  folder().write("subword/tokenizer.json", R"({"model": {"type": "WordPiece"}})");
  expect_refused(2, "--model subword", {"subword/tokenizer.json", "'WordPiece'", ".bin"});
  fs::rename(folder() / "subword/tokenizer.json", folder() / "subword/tokenizer.model");
  expect_refused(kNoLauncher, "--model subword", {"tokenizer.model but no tokenizer.json"});

  const Path weights = folder() / "first/model/model.safetensors";
  fs::resize_file(weights, fs::file_size(weights) - 1);
  expect_refused(3, "--model first/model", {"model.safetensors", "truncated"});
  folder().write("first/model/config.json", "{\"model_type\": ");
  expect_refused(2, "--model first/model", {"config.json", "not valid JSON"});
  folder().write("huge/config.json", R"({"model_type": "gpt2", "n_embd": 1200000})");
  expect_refused(2, "--model huge", {"does not fit", "of parameters", "smaller model"});
}

TEST_F(BadInput, Options) {
  expect_refused(3, "--stepz 3", {"no option '--stepz'", "--help"});
  const std::vector<std::pair<std::string, std::string_view>> mistakes{
      {"--steps 0", "from 1 to"},
      {"--global-batch -4", "'-4'"},
      {"--micro-batch 2.5", "whole number"},
      {"--lr nan", "--lr takes"},
      {"--lr 0,1", "'0,1'"},
      {"--dropout 1", "below 1"},
      {"--optimizer adam", "adamw, sgd or muon"},
      {"--betas 0.9,0.99", "two values"},
      {"--out --overwrite", "--out needs a value"},
      {"--optimizer sgd --betas 0.9 0.9", "no effect"},
      {"--momentum 0.9", "no effect"},
      {"--min-lr 1", "above --lr"},
      {"--epochs 1", "contradict"},
      {"--eval-every 2", "--val-data"},
      {"--freeze h.0", "matches no parameter"},
      {"--freeze '*'", "nothing to train"},
      {"--shard-size 2", "does not divide"},
      {"--resume --overwrite", "contradict"},
      {"--max-file-size 5Gb", "such as 2GiB"},
      {"--offload disk --offload-dir text.txt", "text.txt"},
      {"--out ''", "--out is empty"},
      {"stray", "unexpected argument"},
      {"--config missing.toml", "missing.toml"}};
  for (const auto& [arguments, cause] : mistakes) expect_refused(kNoLauncher, arguments, {cause});

  folder().write("unknown.toml", "lr = 0.1\nstepz = 3\n");
  expect_refused(kNoLauncher, "--config unknown.toml", {"unknown.toml, line 2", "stepz"});
  folder().write("negative.toml", "lr = -1\n");
  expect_refused(kNoLauncher, "--config negative.toml", {"negative.toml, line 1", "at least 0"});
  folder().write("broken.toml", "model = tiny\n");
  expect_refused(kNoLauncher, "--config broken.toml", {"broken.toml, line 1", "quotes"});
  EXPECT_TRUE(failed_once(fsdp(kNoLauncher, "train --model tiny --out run"), {"--data is required"}));
  EXPECT_TRUE(failed_once(fsdp(2, "tran"), {"'tran'", "train, plan, eval"}));
  EXPECT_TRUE(failed_once(fsdp(kNoLauncher, "bench vgg"), {"'vgg'", "gpt-mini"}));
}

TEST_F(BadInput, RanksThatStartFromDifferentOptionsOrFiles) {
  ASSERT_TRUE(succeeded(train(kNoLauncher, "--out first")));
  folder().write("bare/config.json", file_contents(folder() / "first/model/config.json"));
  folder().write("edited.txt", file_contents(folder() / "text.txt").replace(700, 1, "!"));
  const auto expect_refused_with = [&](const std::string& change, const std::vector<std::string_view>& parts) {
    EXPECT_TRUE(
        failed_once(fsdp_on_unlike_ranks(kTrain + std::string("--model first/model"), {.arguments = change}), parts));
    EXPECT_FALSE(fs::exists(folder() / "run")) << change;
  };
  expect_refused_with("--steps 5", {"the options", "--steps 3", "rank 1 has", "--steps 5"});
  expect_refused_with("--data edited.txt", {"the data", "rank 1"});
  expect_refused_with("--model bare", {"weights", "rank 1 has none"});
  expect_refused_with("--data missing.txt", {"rank 1", "missing.txt"});
}

TEST_F(BadInput, ADivergingRunKeepsItsMetricsAndWritesNoModel) {
  EXPECT_TRUE(failed_once(train(3, "--optimizer sgd --lr 1e30 --clip 0"), {"step 2", "NaN", "--lr"}));
  EXPECT_EQ(metrics("run").size(), 1);
  EXPECT_FALSE(fs::exists(folder() / "run/model"));
  EXPECT_TRUE(succeeded(train(kNoLauncher, ""))) << "an unfinished run needs no --overwrite";
}

TEST_F(BadInput, AFinishedRunSurvivesASecondOneAndAFailedOverwrite) {
  ASSERT_TRUE(succeeded(train(kNoLauncher, "")));
  const auto model = [&] { return file_contents(folder() / "run/model/model.safetensors"); };
  const std::string before = model();
  const std::string history = file_contents(folder() / "run/metrics.jsonl");
  EXPECT_TRUE(failed_once(train(2, "--steps 5"), {"finished run", "--overwrite"}));
  EXPECT_EQ(metrics("run").size(), 3);

  const std::string overwrite = "train --model tiny --data text.txt --out run --steps 2 --overwrite";
  EXPECT_TRUE(failed_once(fsdp(kNoLauncher, overwrite, "ulimit -f 16 &&"), {"no room for the model"}));
  EXPECT_EQ(file_contents(folder() / "run/metrics.jsonl"), history);
  EXPECT_TRUE(failed_once(fsdp(kNoLauncher, overwrite + " --optimizer sgd --lr 1e30 --clip 0"), {"diverged"}));
  EXPECT_TRUE(model() == before);
  EXPECT_EQ(file_contents(folder() / "run/metrics.jsonl.old"), history);
  EXPECT_FALSE(fs::exists(folder() / "run/model.partial"));
}

TEST_F(BadInput, AnOutputFolderThatIsTakenOrCannotBeMade) {
  make_folder(folder() / "busy");
  const File lock(folder() / "busy/.lock", File::Mode::kCreate);
  ASSERT_TRUE(lock.try_lock());
  expect_refused(2, "--out busy", {"another job", "busy"});
  expect_refused(3, "--out text.txt/run", {"cannot make", "text.txt/run"});
  folder().write("project/model/config.json", "{}");
  expect_refused(kNoLauncher, "--out project --overwrite", {"project/model", "not a model"});
}

}  // namespace
}  // namespace fsdp::test
