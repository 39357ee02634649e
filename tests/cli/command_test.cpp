#include "tests/cli/command.h"

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include <cmath>

namespace fsdp::test {
namespace {

using nlohmann::json;

using Command = CommandTest;

TEST_F(Command, LearnsATextThatItThenEvaluatesAndRecites) {
  const Result trained =
      train(2, "--steps 150 --global-batch 32 --lr 0.01 --dropout 0 --val-fraction 0.2 --eval-every 100");
  ASSERT_TRUE(succeeded(trained));
  for (const char* shown : {"step 150/150", "tokens/s", "per rank", "left", "val_loss", "run/model"}) {
    EXPECT_NE(trained.log.find(shown), std::string::npos) << shown << " is not in:\n" << trained.log;
  }
  EXPECT_EQ(trained.log.find_first_of("\r\x1b"), std::string::npos);

  const json steps = metrics("run");
  ASSERT_EQ(steps.size(), 150);
  EXPECT_NEAR(steps[0]["loss"].get<double>(), std::log(256), 0.1);
  EXPECT_LT(steps[149]["val_loss"], 0.3);
  for (size_t i = 0; i < steps.size(); ++i) {
    EXPECT_EQ(steps[i]["step"], i + 1);
    EXPECT_EQ(steps[i].contains("val_loss"), i == 99 || i == 149);
    for (const char* key : {"loss", "grad_norm", "lr", "step_ms", "peak_bytes"}) EXPECT_GT(steps[i].at(key), 0) << key;
  }

  folder().write("held out.txt", file_contents(folder() / "text.txt").substr(1032));
  const Result evaluated = fsdp(3, "eval --model run/model --data 'held out.txt' --json --device cpu");
  ASSERT_TRUE(succeeded(evaluated));
  const json score = json::parse(evaluated.output);
  EXPECT_NEAR(score["loss"].get<double>(), steps[149]["val_loss"].get<double>(), 1e-6);
  EXPECT_NEAR(score["perplexity"].get<double>(), std::exp(score["loss"].get<double>()), 1e-9);

  const std::string generate = "generate --model run/model --prompt 'the quick' --tokens 32 --device cpu ";
  for (const int ranks : {kNoLauncher, 2}) {
    EXPECT_EQ(fsdp(ranks, generate + "--temperature 0").output, "the quick brown fox jumps over a lazy dog\n");
  }
  const std::string sampled = fsdp(kNoLauncher, generate + "--temperature 3 --seed 1").output;
  EXPECT_EQ(fsdp(kNoLauncher, generate + "--temperature 3 --seed 1").output, sampled);
  EXPECT_NE(fsdp(kNoLauncher, generate + "--temperature 3 --seed 2").output, sampled);
}

TEST_F(Command, LearnsCompletionsAndStopsAtTheirEnd) {
  folder().write("pairs.jsonl", R"({"prompt": "cat:", "completion": "meow"}
                                   {"prompt": "cow:", "completion": "moo"}
                                   {"prompt": "owl:", "completion": "hoo hoo hoo hoo"})");
  const Result trained = train(2, "--data pairs.jsonl --steps 100 --global-batch 3 --lr 0.01 --dropout 0");
  ASSERT_TRUE(succeeded(trained));
  EXPECT_NE(trained.log.find("warning: 1 of the 3 records in pairs.jsonl are cut"), std::string::npos) << trained.log;
  EXPECT_EQ(trained.log.find("warning"), trained.log.rfind("warning"));
  EXPECT_EQ(fsdp(2, "generate --model run/model --prompt cow: --temperature 0 --device cpu").output, "cow:moo\n");
  EXPECT_EQ(fsdp(kNoLauncher, "tokenize --model run/model --data pairs.jsonl --device cpu").output,
            "37 tokens, of which 25 are targets, in 3 records of up to 20\n");
}

TEST_F(Command, WritesTheSameBytesOnAnyNumberOfRanks) {
  const std::string options = "--global-batch 7 --micro-batch 2 --clip 0.1 --steps 5 --seed 4 --out ";
  ASSERT_TRUE(succeeded(train(kNoLauncher, options + "alone")));
  for (const int ranks : {1, 2, 3, 4, 5}) {
    const std::string run = std::to_string(ranks);
    ASSERT_TRUE(succeeded(train(ranks, options + run + (ranks == 3 ? " --no-reshard --no-shared-shards" : ""))));
    EXPECT_TRUE(weights(run) == weights("alone")) << ranks << " ranks";
    for (const char* key : {"loss", "grad_norm"}) EXPECT_EQ(metrics(run)[4][key], metrics("alone")[4][key]);
  }
  ASSERT_TRUE(succeeded(train(kNoLauncher, options + "other --seed 5")));
  EXPECT_FALSE(weights("other") == weights("alone"));
}

TEST_F(Command, SavesMemoryWithoutChangingABitAndReplicatesWithinRounding) {
  const std::string options = "--global-batch 15 --micro-batch 2 --optimizer sgd --lr 0.1 --out ";
  ASSERT_TRUE(succeeded(train(2, options + "plain")));
  ASSERT_TRUE(succeeded(train(2, options + "saving --recompute --offload disk --offload-dir 'my disk'")));
  EXPECT_TRUE(weights("saving") == weights("plain"));
  const double loss = metrics("plain")[2]["loss"];
  for (const auto& [change, tolerance] : {std::pair("--shard-size 2", 1e-6),
                                          {"--shard-size 1 --offload cpu", 1e-6},
                                          {"--param-dtype fp16 --reduce-dtype bf16 --shard-size 2", 1e-3}}) {
    ASSERT_TRUE(succeeded(train(4, options + "other --overwrite " + change)));
    EXPECT_NEAR(metrics("other")[2]["loss"].get<double>(), loss, tolerance * loss) << change;
  }
}

TEST_F(Command, CountsEpochsInSamples) {
  // 1,290 bytes are 108 samples, the last of them short.
  ASSERT_TRUE(succeeded(fsdp(kNoLauncher, "train --model tiny --data text.txt --out one --global-batch 50")));
  EXPECT_EQ(metrics("one").size(), 3);
  ASSERT_TRUE(
      succeeded(fsdp(kNoLauncher, "train --model tiny --data text.txt --out more --global-batch 52 --epochs 2.4")));
  EXPECT_EQ(metrics("more").size(), 5);
}

TEST_F(Command, TakesOptionsFromTomlUnlessTheCommandLineHasThem) {
  folder().write(
      "run.toml",
      "\xEF\xBB\xBF# saved on Windows\r\nmodel = 'tiny'\r\ndata = \"text.txt\"\r\nout = \"run #1\" # a comment\r\n"
      "betas = [0.8,\r\n 0.9]\r\nno_shuffle = true\r\nfreeze = ['*.wpe.*', '*.h.0.*']\r\noverwrite = false\r\n"
      "[train]\r\nsteps = 1_000\r\nglobal-batch = 5\r\nlr = 1e-2\r\n[generate]\r\nprompt = 'unused'\r\n");
  ASSERT_TRUE(succeeded(fsdp(kNoLauncher, "train --steps 3 --config run.toml --threads 1 --device cpu")));
  ASSERT_TRUE(succeeded(train(
      kNoLauncher, "--betas 0.8 0.9 --no-shuffle --global-batch 5 --lr 0.01 --freeze '*.wpe.*' --freeze '*.h.0.*'")));
  EXPECT_TRUE(weights("run #1") == weights("run"));

  // What the command line makes void in the file is dropped, and a list is replaced.
  ASSERT_TRUE(succeeded(
      fsdp(kNoLauncher, "train --config run.toml --epochs 0.138 --optimizer sgd --freeze '*.h.1.*' --out sgd")));
  ASSERT_TRUE(succeeded(fsdp(kNoLauncher,
                             "train --model tiny --data text.txt --no-shuffle --global-batch 5 --lr 0.01 "
                             "--steps 3 --optimizer sgd --freeze '*.h.1.*' --out plain")));
  EXPECT_TRUE(weights("sgd") == weights("plain"));
}

TEST_F(Command, ContinuesFromItsOwnModelInPlace) {
  ASSERT_TRUE(succeeded(train(kNoLauncher, "--steps 20 --lr 0.01")));
  const json first = metrics("run");
  const Result again = train(2, "--model run/model --overwrite");
  ASSERT_TRUE(succeeded(again));
  EXPECT_EQ(again.log.find("warning"), std::string::npos) << again.log;
  EXPECT_EQ(metrics("run").size(), 3);
  EXPECT_LT(metrics("run")[0]["loss"], first[10]["loss"]);
  EXPECT_TRUE(std::filesystem::exists(folder() / "run/model/tokenizer.json"));
  EXPECT_FALSE(std::filesystem::exists(folder() / "run/model.partial"));
}

TEST_F(Command, BenchPrintsOneLineOfJson) {
  for (const std::string workload : {"mlp", "gpt-nano"}) {
    const Result result = fsdp(2, fmt::format("bench {} --steps 2 --json --threads 1 --device cpu", workload));
    ASSERT_TRUE(succeeded(result));
    const json line = json::parse(result.output);
    EXPECT_EQ(line["workload"], workload);
    EXPECT_EQ(line["ranks"], 2);
    const double items = line["items_per_s"].get<double>() * line["step_ms"].get<double>() / 1000;
    EXPECT_NEAR(items / (workload == "mlp" ? 2 * 32 : 2 * 6 * 64), 1, 0.01);
  }
}

TEST_F(Command, BenchCountsTheRealTokensOfChats) {
  const Result result = fsdp(kNoLauncher,
                             "bench qwen-chats-gpu --model llama-nano --seq-len 64 --global-batch 3 --steps 1 --json "
                             "--threads 1 --device cpu");
  ASSERT_TRUE(succeeded(result));
  // Two steps warm up, so the chats are numbers 6 to 8. They have 109, 463 and 33 tokens, which are cut to 64.
  EXPECT_EQ(json::parse(result.output)["items_per_step"], 64 + 64 + 33);
  EXPECT_TRUE(failed_once(fsdp(kNoLauncher, "bench mlp --model gpt-nano --device cpu"), {"Leave out --model"}));
}

TEST_F(Command, SelftestListsKernelsAndCollectivesWithTheirRates) {
  const Result result = fsdp(3, "selftest --rows 37 --repeats 1 --threads 1 --device cpu");
  ASSERT_TRUE(succeeded(result));
  for (const char* shown : {"attention backward", "reduce_scatter", "bf16", "GB/s", "TFLOP/s", "checks passed"}) {
    EXPECT_NE(result.output.find(shown), std::string::npos) << shown << " is not in:\n" << result.output;
  }
}

TEST_F(Command, HelpIsPrintedOnce) {
  const Result help = fsdp(kNoLauncher, "train --help");
  ASSERT_TRUE(succeeded(help));
  EXPECT_NE(help.output.find("--global-batch"), std::string::npos);
  EXPECT_EQ(fsdp(2, "train --help").output, help.output);
  for (const char* command : {"eval", "generate", "export", "inspect", "bench"}) {
    EXPECT_NE(fsdp(kNoLauncher, "--help").output.find(command), std::string::npos);
    EXPECT_NE(fsdp(kNoLauncher, fmt::format("{} -h", command)).output.find("Example"), std::string::npos);
  }
}

}  // namespace
}  // namespace fsdp::test
