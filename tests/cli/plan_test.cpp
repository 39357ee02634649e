// fsdp plan, --memory-budget and --trace.
#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include <regex>
#include <set>
#include <utility>

#include "tests/cli/plan_sample.h"

namespace fsdp::test {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;
using SlowPlanTest = PlanTest;

constexpr std::string_view kJob = "--model wide --data text.txt --device cpu --steps 3 --global-batch 12 ";

TEST_F(PlanTest, IsWhatTheRunThenHolds) { expect_true_plans("cpu", "", 0, 9); }
TEST_F(SlowPlanTest, IsWhatTheRunThenHolds) { expect_true_plans("cpu", "", 9, 90); }

TEST_F(SlowPlanTest, IsNearWhatTheSystemSaysThatARankHolds) {
  folder().write("big/config.json", R"({"model_type": "llama", "num_hidden_layers": 6, "num_attention_heads": 8,
      "hidden_size": 512, "intermediate_size": 1376, "vocab_size": 16000, "max_position_embeddings": 256})");
  for (const char* settings : {"gpt-mini --data text.txt", "gpt-mini --data text.txt --recompute --param-dtype bf16",
                               "gpt2 --data text.txt --seq-len 32 --offload disk", "big --data text.txt",
                               "big --data text.txt --memory-budget 250MiB --save-every 1",
                               "resnet18 --data digits --image-size 96", "resnet50 --data digits --image-size 64"}) {
    const std::string arguments = fmt::format("--model {} --device cpu --steps 3 --global-batch 8", settings);
    const double planned = plan(2, arguments)["peak_bytes"];
    RunningJob job(folder().path(), 2, "train --out run --overwrite --threads 1 " + arguments);
    ASSERT_TRUE(job.await("steps of"));
    const auto held = static_cast<double>(job.watch_memory(0));
    ASSERT_TRUE(succeeded(job.wait()));
    fmt::print("{}: {:.0f} MiB planned, {:.0f} MiB held\n", settings, planned / (1 << 20), held / (1 << 20));
    EXPECT_NEAR(held, planned, 0.1 * planned + (64 << 20)) << settings;
  }
}

TEST_F(PlanTest, AgreesWithArithmeticForALargeJobOnGpusThatAreNotThere) {
  folder().write("70b/config.json", R"({"model_type": "llama", "num_hidden_layers": 80, "hidden_size": 8192,
      "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 128256})");
  constexpr double kParameters = 70'553'706'496;
  constexpr double kShard = kParameters / 512;
  constexpr double kTokens = 5 * 1024;
  const std::string job =
      "--model 70b --device cuda --hosts 64 --gpu-memory 79GiB --global-batch 2560 --micro-batch 1 ";
  const json plain = plan(512, job + "--compute-rate 500 --link-rate 1GB");
  EXPECT_EQ(plain["parameters"], kParameters);
  EXPECT_NEAR(plain["device"]["parameters"], 6 * kShard, 0.01 * kShard);
  EXPECT_NEAR(plain["device"]["optimizer"], 8 * kShard, 0.01 * kShard);
  // Five times, two gathers in bf16 and a reduction in fp32. The last block is gathered once.
  constexpr double kBlock = 855'654'400;
  const double sent = 5 * (8 * kParameters - 2 * kBlock) * 511 / 512;
  EXPECT_NEAR(plain["sent_bytes"], sent, 0.001 * sent);
  const double to_other_hosts = sent * 63 / 511;
  EXPECT_NEAR(plain["network_bytes"], to_other_hosts, 0.001 * to_other_hosts);
  // The link is far too slow to hide, so it sets the pace.
  const json& estimate = plain["estimate"];
  EXPECT_NEAR(estimate["step_ms"], to_other_hosts / 1e6, 0.04 * to_other_hosts / 1e6);
  const double products_ms = 6 * kParameters * kTokens / 500e9;
  EXPECT_NEAR(estimate["compute_ms"], 1.25 * products_ms, 0.25 * products_ms);
  EXPECT_GT(estimate["exposed_communication_ms"], 0.9 * estimate["step_ms"].get<double>());

  for (const auto& [offload, place] : {std::pair("cpu", "host"), std::pair("disk", "disk")}) {
    const json offloaded = plan(512, fmt::format("{} --offload {} --offload-dir absent", job, offload));
    EXPECT_EQ(offloaded["device"]["optimizer"], 0);
    EXPECT_NEAR(offloaded[place]["total"], 18 * kShard, 0.05 * kShard);
    EXPECT_FALSE(offloaded.contains("estimate"));
  }
  EXPECT_FALSE(fs::exists(folder() / "absent"));
}

TEST_F(PlanTest, FitsALargeModelInAnH100AndSpendsItsSpareMemoryOnASmallOne) {
  folder().write("8b/config.json", R"({"model_type": "llama", "num_hidden_layers": 32, "hidden_size": 4096,
      "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256,
      "max_position_embeddings": 8192})");
  folder().write("1.5b/config.json", R"({"model_type": "llama", "num_hidden_layers": 28, "hidden_size": 1536,
      "intermediate_size": 8960, "num_attention_heads": 12, "num_key_value_heads": 2, "vocab_size": 151936,
      "tie_word_embeddings": true})");
  const Result assumed = fsdp(kNoLauncher, "plan --model 8b --ranks 8 --device cuda", "env CUDA_VISIBLE_DEVICES=");
  EXPECT_TRUE(logged(assumed, {"80 GB H100", "--gpu-memory"}));
  EXPECT_NE(assumed.output.find("--offload none --param-dtype bf16"), std::string::npos) << assumed.output;

  const json longer = plan(8, "--model 8b --gpu-memory 79GiB --seq-len 8192");
  EXPECT_LT(longer["peak_bytes"], int64_t{75} << 30);
  EXPECT_EQ(longer["settings"]["offload"], "none");
  EXPECT_EQ(plan(1, "--model 8b --gpu-memory 79GiB")["settings"]["offload"], "cpu");

  for (const int ranks : {1, 8}) {
    const json settings = plan(ranks, "--model 1.5b --gpu-memory 79GiB --global-batch 64")["settings"];
    EXPECT_GE(settings["micro_batch"], 8);
    EXPECT_EQ(settings["reshard"], false);
    EXPECT_EQ(settings["recompute"], false);
  }

  const Result misfit = fsdp(kNoLauncher, "plan --model 8b --gpu-memory 24GiB --offload none --json");
  EXPECT_TRUE(logged(misfit, {"train would refuse", "more GPUs", "--offload disk would save more"}));
  EXPECT_EQ(json::parse(misfit.output)["fits"], false);
  EXPECT_TRUE(failed_once(fsdp(kNoLauncher, "plan --model 8b --gpu-memory 24GiB --device cpu"), {"has no effect"}));
}

TEST_F(PlanTest, AnEstimateIsTheSumOfItsPartsAndGrowsWithTheBatchUnderEveryOffload) {
  for (const char* offload : {"none", "cpu", "disk"}) {
    double shorter_ms = 0;
    // A dry run takes three rounds, and works out the time of any more from those.
    for (const int rounds : {2, 3, 4, 40}) {
      SCOPED_TRACE(fmt::format("{} rounds with --offload {}", rounds, offload));
      json parts =
          plan(2, fmt::format("--model gpt2 --gpu-memory 79GiB --compute-rate 600 --micro-batch 1 --no-reshard "
                              "--prefetch 1 --global-batch {} --offload {}",
                              2 * rounds, offload))["estimate"];
      const double step_ms = parts["step_ms"];
      parts.erase("step_ms");
      double sum_ms = 0;
      for (const double part_ms : parts) {
        EXPECT_GE(part_ms, 0);
        sum_ms += part_ms;
      }
      EXPECT_NEAR(sum_ms, step_ms, 1e-6 * step_ms);
      EXPECT_GT(step_ms, std::exchange(shorter_ms, step_ms));
    }
  }
}

TEST_F(PlanTest, PackedRecordsArePlannedForOneLongRecordAndNotForAMicroBatchOfThem) {
  std::string records;
  for (int i = 0; i < 64; ++i)
    records += fmt::format(R"({{"text": "{:a>{}}"}}{})", "b", i % 16 == 0 ? 1024 : 200, '\n');
  folder().write("uneven.jsonl", records);
  folder().write("deep/config.json", R"({"model_type": "llama", "num_hidden_layers": 4, "hidden_size": 2048,
      "intermediate_size": 8192, "num_attention_heads": 16, "vocab_size": 256})");
  const std::string job = "--model deep --gpu-memory 79GiB";
  const json full = plan(1, job), packed = plan(1, job + " --data uneven.jsonl");
  EXPECT_EQ(full["settings"]["micro_batch"], 16);
  EXPECT_EQ(packed["settings"]["micro_batch"], 16);
  EXPECT_LT(packed["device"]["activations"].get<int64_t>(), full["device"]["activations"].get<int64_t>() / 2);
}

// A sanitizer's own mappings do not fit under a limit on a process's data.
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
TEST_F(PlanTest, TheCpuKeepsItsUsualSettingsIfTheyFitAndOtherwiseChoosesSomeThatDo) {
  folder().write("logits/config.json", R"({"model_type": "gpt2", "n_layer": 1, "n_head": 1, "n_embd": 8,
      "n_positions": 64, "vocab_size": 60000})");
  const std::string job = "--model logits --data text.txt --device cpu --threads 1 --steps 1 ";
  const json usual = plan(1, job);
  EXPECT_EQ(usual["settings"]["micro_batch"], 16);
  EXPECT_EQ(usual["settings"]["reshard"], true);
  EXPECT_EQ(train(kNoLauncher, "--out usual").log.find("the choice is"), std::string::npos);

  const std::string limit = fmt::format("ulimit -d {} &&", usual["peak_bytes"].get<int64_t>() >> 10);
  EXPECT_TRUE(
      logged(fsdp(kNoLauncher, "train --out run " + job, limit), {"of host memory, the choice is", "finished"}));
  EXPECT_LE(metrics("run").back()["peak_bytes"], usual["peak_bytes"].get<int64_t>() / 4 * 3);
  EXPECT_TRUE(failed_once(fsdp(kNoLauncher, "train --out other --micro-batch 16 " + job, limit),
                          {"does not fit", "--micro-batch 1 would save more"}));
}

TEST_F(PlanTest, ALimitOnAddressSpaceLeavesRoomForLibrariesAndThreads) {
  folder().write("logits/config.json", R"({"model_type": "gpt2", "n_layer": 1, "n_head": 1, "n_embd": 8,
      "n_positions": 64, "vocab_size": 60000})");
  const std::string job = "train --model logits --data text.txt --device cpu --threads 4 --steps 1 --out run";
  EXPECT_TRUE(logged(fsdp(kNoLauncher, job, "ulimit -v 400000 &&"), {"the choice is", "finished"}));
}
#endif

TEST_F(PlanTest, SaysItInWordsAndRefusesWhatTrainWould) {
  const Result result = fsdp(kNoLauncher, "plan --model resnet18 --ranks 4 --device cpu --link-rate 1GB");
  ASSERT_TRUE(succeeded(result));
  for (const char* part : {"4 CPU ranks", "gathered units", "peak", "Each rank sends", "An estimate"}) {
    EXPECT_NE(result.output.find(part), std::string::npos) << result.output;
  }
  EXPECT_TRUE(failed_once(fsdp(kNoLauncher, "plan --model wide --ranks 4 --shard-size 3"), {"does not divide"}));
  EXPECT_TRUE(failed_once(fsdp(kNoLauncher, "plan --model wide --ranks 2 --hosts 3"), {"3 hosts"}));
  EXPECT_TRUE(failed_once(fsdp(kNoLauncher, "plan --model wide --val-fraction 0.1"), {"Add --data"}));
  EXPECT_TRUE(failed_once(fsdp(kNoLauncher, "plan --model wide --seq-len 101"), {"context of 100"}));
}

TEST_F(PlanTest, WarnsOfRanksWithoutSamplesAsTrainDoes) {
  const std::string job = std::string(kJob) + "--micro-batch 6 ";
  const std::vector<std::string_view> warning{"only 2 of the 3 ranks", "--global-batch of 18"};
  EXPECT_TRUE(logged(fsdp(kNoLauncher, "plan --ranks 3 " + job), warning));
  EXPECT_TRUE(logged(fsdp(3, "train --out run " + job), warning));
  EXPECT_EQ(fsdp(kNoLauncher, "plan --ranks 2 " + job).log.find("warning"), std::string::npos);
}

TEST_F(PlanTest, ABudgetGivesUpSpeedAsItShrinksAndHoldsThroughSavingAndExport) {
  const std::string job = fmt::format("{} --save-every 2 --export-dtype bf16 --offload none ", kJob);
  json last = plan(2, job + "--memory-budget 1GiB");
  EXPECT_EQ(last["settings"]["micro_batch"], 6);
  EXPECT_EQ(last["settings"]["recompute"], false);
  for (int cut = 0; cut < 3; ++cut) {
    const int64_t budget = last["peak_bytes"].get<int64_t>() - 1;
    const json next = plan(2, fmt::format("{} --memory-budget {}", job, budget));
    EXPECT_LE(next["peak_bytes"], budget);
    last = next;
  }
  const int64_t tight = last["peak_bytes"];
  EXPECT_EQ(measure_peak(2, fmt::format("{} --memory-budget {}", job, tight)), tight);
  const std::string chosen = weights("run");
  measure_peak(1, fmt::format("{} --micro-batch {}", job, last["settings"]["micro_batch"].get<int>()));
  EXPECT_TRUE(weights("run") == chosen);
}

TEST_F(PlanTest, AShortBudgetIsRefusedBeforeStepOneWithTheSmallestThatWillDo) {
  for (const char* offload : {"--offload none", "--offload disk", "--offload-dir ."}) {
    const std::string job =
        fmt::format("train {} --threads 1 --out run --overwrite {} --memory-budget ", kJob, offload);
    fs::remove_all(folder() / "run");
    const Result refusal = fsdp(2, job + "100KiB");
    ASSERT_TRUE(failed_once(refusal, {"--memory-budget of 100 KiB", "of activations", "--micro-batch 1"}));
    EXPECT_FALSE(fs::exists(folder() / "run"));
    std::smatch least;
    ASSERT_TRUE(std::regex_search(refusal.log, least, std::regex("would do is (\\d+)KiB")));
    const int64_t kib = std::stoll(least[1]);
    EXPECT_TRUE(failed_once(fsdp(2, fmt::format("{}{}KiB", job, kib - 1)), {"nothing fits"}));
    EXPECT_TRUE(logged(fsdp(2, fmt::format("{}{}KiB", job, kib)), {"the choice is --micro-batch 1", "finished"}));
    EXPECT_LE(metrics("run").back()["peak_bytes"], kib << 10);
  }
}

TEST_F(PlanTest, ABudgetKeepsItsMicroBatchOnResuming) {
  // The default would be 250, in two rounds.
  const std::string job = "--global-batch 500 --memory-budget 1GiB --out ";
  ASSERT_TRUE(logged(train(kNoLauncher, job + "whole"), {"the choice is --micro-batch 500"}));
  ASSERT_TRUE(succeeded(train(kNoLauncher, job + "parts --stop-after 1")));
  ASSERT_TRUE(logged(train(kNoLauncher, job + "parts --resume"), {"the choice is --micro-batch 500"}));
  EXPECT_TRUE(weights("parts") == weights("whole"));
}

TEST_F(PlanTest, RecordsOfEveryLengthFitInTheBudgetOfTheirPlan) {
  for (const char* settings :
       {"llama --recompute --dropout 0.1", "wide --param-dtype bf16", "llama-nano --recompute"}) {
    const std::string job =
        fmt::format("--model {} --data records.jsonl --device cpu --global-batch 1 --epochs 1", settings);
    const int64_t planned = plan(1, job)["peak_bytes"];
    EXPECT_EQ(measure_peak(1, job), planned) << settings;
  }
}

TEST_F(PlanTest, ABudgetTurnsToTheDiskForStateThatDoesNotFit) {
  const json chosen = plan(2, "--model gpt2 --device cpu --seq-len 64 --memory-budget 700MiB --offload-dir /var/tmp");
  EXPECT_EQ(chosen["settings"]["offload"], "disk");
  EXPECT_TRUE(
      failed_once(fsdp(kNoLauncher, "plan --model gpt2 --device cpu --memory-budget 1GiB --offload-dir /dev/shm/a"),
                  {"an --offload-dir that is on a disk"}));
}

TEST_F(PlanTest, ATraceHasEveryRankAndStreamAndChangesNoBit) {
  ASSERT_TRUE(succeeded(train(3, "--offload disk")));
  const std::string untraced = weights("run");
  const Result result = train(3, "--offload disk --overwrite --trace run/new/trace.json");
  EXPECT_TRUE(logged(result, {"compute", "exposed communication", "optimizer", "data wait", "the slowest rank is"}));
  EXPECT_TRUE(weights("run") == untraced);

  const json events = json::parse(file_contents(folder() / "run/new/trace.json"))["traceEvents"];
  std::map<int, std::string> names;
  for (const json& event : events) {
    if (event["ph"] == "M") names[event["tid"]] = event["args"]["name"];
  }
  std::set<std::string> seen;
  for (const json& event : events) {
    if (event["ph"] != "X") continue;
    EXPECT_GE(event["dur"], 0);
    seen.insert(fmt::format("{}/{}/{}", names[event["pid"]], names[event["tid"]], event["name"].get<std::string>()));
  }
  for (const int rank : {0, 1, 2}) {
    for (const char* span :
         {"compute/step 3", "compute/batch", "compute/matmul", "compute/adamw_step",
          "compute/backward of unit transformer.h.1", "upload/read", "download/write", "file reader/read",
          "file writer/write", "gather/all_gather unit transformer.h.0 at step 1",
          "reduce/reduce_scatter unit transformer.h.0 at step 3"}) {
      EXPECT_TRUE(seen.contains(fmt::format("rank {}/{}", rank, span))) << rank << span;
    }
  }
  EXPECT_TRUE(failed_once(train(2, "--out other --trace wide"), {"--trace wide", "not a regular file"}));
  EXPECT_TRUE(failed_once(train(kNoLauncher, "--out other --trace text.txt"), {"text.txt", "not a trace"}));
  EXPECT_TRUE(failed_once(train(kNoLauncher, "--out other --trace other/model/a"), {"writes something else"}));
}

TEST_F(PlanTest, ReadsTheTableOfTrainAndThenItsOwn) {
  folder().write("run.toml", "[plan]\nmicro-batch = 3\n[train]\nmicro-batch = 2\nrecompute = true\nout = 'run'\n");
  const std::string job(kJob);
  EXPECT_EQ(plan(2, job + "--config run.toml"), plan(2, job + "--micro-batch 3 --recompute"));
  EXPECT_NE(plan(2, job + "--config run.toml"), plan(2, job + "--micro-batch 3"));
}

TEST_F(PlanTest, ABenchmarkTracesTheStepsAfterThoseThatItTimes) {
  ASSERT_TRUE(succeeded(fsdp(kNoLauncher, "bench mlp --device cpu --steps 4 --trace trace.json")));
  const json events = json::parse(file_contents(folder() / "trace.json"))["traceEvents"];
  std::vector<std::string> steps;
  for (const json& event : events) {
    if (const std::string name = event["name"]; name.starts_with("step ")) steps.push_back(name);
  }
  EXPECT_EQ(steps, (std::vector<std::string>{"step 7", "step 8"}));
}

}  // namespace
}  // namespace fsdp::test
