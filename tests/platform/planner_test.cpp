// What the fsdp command chooses on a GPU when no option says otherwise.
#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include <regex>
#include <tuple>

#include "tests/cli/plan_sample.h"

namespace fsdp::test {
namespace {

class GpuDefaults : public PlanTest {
 protected:
  static constexpr const char* kChats = "--model llama --data chats.jsonl ";
  static constexpr const char* kText = "--model llama --data text.txt --seq-len 32 --global-batch 4 --steps 2 ";

  GpuDefaults() {
    std::string chats;
    for (const int32_t length : random_ids(16, 20, 3)) {
      chats += fmt::format(
          R"({{"messages": [{{"role": "user", "content": "?"}}, {{"role": "assistant", "content": "{:a>{}}"}}]}}{})",
          "b", length + 1, '\n');
    }
    folder().write("chats.jsonl", chats);
  }

  /// The prefix of a command that runs on emulated GPUs with so much memory each.
  static std::string on_gpus(int64_t memory_bytes = int64_t{4} << 30, std::string_view variables = "") {
    return fmt::format("env -u CUDA_VISIBLE_DEVICES FSDP_CUDA_PLUGIN='{}' FSDP_EMULATOR_MEMORY_BYTES={} {}",
                       FSDP_EMULATED_PLUGIN, memory_bytes, variables);
  }

  /// The memory of a small GPU whose usable three quarters just hold this plan.
  int64_t memory_for(int ranks, const std::string& arguments) const {
    return plan(ranks, "--device cuda " + arguments)["peak_bytes"].get<int64_t>() / 3 * 4 + 4;
  }
};

TEST_F(GpuDefaults, ChatsTrainInBf16WithNoOptions) {
  for (const int ranks : {1, 2}) {
    const Result result = fsdp(ranks, fmt::format("train {} --out {}", kChats, ranks), on_gpus());
    EXPECT_TRUE(logged(result, {"of a rank's 4.00 GiB of GPU memory, the choice is", "--no-reshard --prefetch",
                                "--offload none --param-dtype bf16", "finished"}));
    EXPECT_EQ(result.log.find("--recompute"), std::string::npos) << result.log;
  }
  ASSERT_TRUE(succeeded(fsdp(kNoLauncher, fmt::format("train {} --out cpu --device cpu", kChats))));
  const double loss = metrics("cpu")[0]["loss"];
  for (const char* run : {"1", "2"}) {
    EXPECT_NEAR(metrics(run)[0]["loss"].get<double>(), loss, loss / 256);  // The precision of bf16.
    EXPECT_NE(metrics(run)[0]["loss"].get<double>(), loss);
  }
}

/// Tiled attention multiplies batches of matrices, so a run that finishes without such products has never used it.
TEST_F(GpuDefaults, EveryMicroBatchTakesFusedAttentionAtRecordLengthsFrom1To300) {
  folder().write("long/config.json", R"({"model_type": "llama", "num_hidden_layers": 1, "hidden_size": 16,
    "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 256, "max_position_embeddings": 512})");
  std::string records;
  for (int length = 1; length <= 300; ++length) {
    records += fmt::format(R"({{"prompt": "?", "completion": "{:a>{}}"}}{})", "b", length, '\n');
  }
  folder().write("records.jsonl", records);
  const std::string prefix = on_gpus(int64_t{4} << 30, "FSDP_EMULATOR_CUBLAS=unbatched");
  const std::string train = "train --model long --data records.jsonl --epochs 1 --micro-batch 1 --out ";
  const Result result = fsdp(2, train + "fused", prefix);
  EXPECT_TRUE(logged(result, {"--param-dtype bf16", "finished"}));
  EXPECT_EQ(result.log.find("tiled"), std::string::npos) << result.log;
  for (const char* packed :
       {"ragged --micro-batch 5 --steps 2", "singly --micro-batch 5 --steps 2 --seq-len 128 --deterministic"}) {
    const Result several =
        fsdp(kNoLauncher, std::string("train --model long --data records.jsonl --out ") + packed, prefix);
    EXPECT_TRUE(logged(several, {"packed micro-batches of 5", "finished"}));
    EXPECT_EQ(several.log.find("tiled"), std::string::npos) << several.log;
  }
  EXPECT_TRUE(failed_once(fsdp(kNoLauncher, train + "tiled --dropout 0.1", prefix), {"cuBLASLt has no algorithm"}));
}

TEST_F(GpuDefaults, ASmallGpuGetsTheSettingsThatItsPlanSaysAndRunsWithinItsMemory) {
  const std::string job = "--model llama --data text.txt --global-batch 2 --steps 2";
  // Offload can be the faster of the two for so small a model, so the first case rules it out.
  for (const auto& [given, least, price] : {std::tuple("--offload none", "--offload none", "for recomputation"),
                                            std::tuple("", "--offload cpu", "for recomputation and offload")}) {
    const int64_t memory =
        memory_for(2, fmt::format("{} --micro-batch 1 --no-reshard=false --prefetch 0 --recompute {}", job, least));
    const nlohmann::json planned = plan(2, fmt::format("{} {} --gpu-memory {}", job, given, memory));
    const Result result = fsdp(2, fmt::format("train {} {} --out run --overwrite", job, given), on_gpus(memory));
    const std::string offload = "--offload " + planned["settings"]["offload"].get<std::string>();
    EXPECT_TRUE(logged(result, {offload, "Memory is short", price, "finished"}));
    EXPECT_EQ(metrics("run").back()["peak_bytes"], planned["peak_bytes"]);
    EXPECT_LE(planned["peak_bytes"], memory - memory / 4);
  }
}

TEST_F(GpuDefaults, ARunThatCannotFitIsRefusedAndGivenOptionsAreNotOverridden) {
  const std::string train = fmt::format("train {} --out run ", kText);
  EXPECT_TRUE(failed_once(fsdp(2, train, on_gpus(200'000)), {"does not fit in", "195 KiB of GPU memory", "more GPUs"}));
  const std::string given = "--micro-batch 2 --recompute=false --offload none";
  const int64_t memory = memory_for(2, kText + given + " --no-reshard=false --prefetch 0") - 4096;
  EXPECT_TRUE(failed_once(fsdp(2, train + given, on_gpus(memory)),
                          {"with --micro-batch 2", "--micro-batch 1, --recompute or --offload disk would save more"}));
  EXPECT_FALSE(std::filesystem::exists(folder() / "run"));
}

TEST_F(GpuDefaults, ThePlanIsForTheRankWithTheLeastMemoryAndRanksOnOneGpuDivideIt) {
  const std::string train = "train --model tiny --data text.txt --steps 1 --out run --overwrite";
  EXPECT_TRUE(logged(fsdp(2, train, on_gpus(64 << 20, "FSDP_EMULATOR_GPUS=1")), {"a rank's 32.0 MiB", "finished"}));
  const SecondRank smaller{.variables = fmt::format("FSDP_EMULATOR_MEMORY_BYTES={}", 48 << 20)};
  EXPECT_TRUE(logged(fsdp_on_unlike_ranks(train, smaller, on_gpus(64 << 20)), {"a rank's 48.0 MiB", "finished"}));
}

TEST_F(GpuDefaults, MemoryThatAnotherProcessHoldsChangesNoChoiceAndTheErrorGivesABudgetThatWorks) {
  constexpr int64_t kMemory = 64 << 20;
  const int64_t peak = plan(1, fmt::format("{} --gpu-memory {}", kText, kMemory))["peak_bytes"];
  const std::string prefix = on_gpus(kMemory, fmt::format("FSDP_EMULATOR_FOREIGN_BYTES={}", kMemory - peak + 1));
  const std::string train = fmt::format("train {} --out run ", kText);
  const Result refusal = fsdp(kNoLauncher, train, prefix);
  ASSERT_TRUE(failed_once(refusal, {"Another process", "nvidia-smi"}));
  std::smatch budget;
  ASSERT_TRUE(std::regex_search(refusal.log, budget, std::regex("--memory-budget \\w+")));
  EXPECT_TRUE(logged(fsdp(kNoLauncher, train + budget.str(), prefix), {"finished"}));
}

TEST_F(GpuDefaults, AResumedRunKeepsItsDtypeAndItsMicroBatch) {
  const std::string train = "train --model tiny --data text.txt --steps 2 --global-batch 6 --deterministic --out ";
  const std::string given = " --param-dtype fp16 --micro-batch 2";
  ASSERT_TRUE(succeeded(fsdp(kNoLauncher, train + "whole" + given, on_gpus())));
  ASSERT_TRUE(succeeded(fsdp(kNoLauncher, train + "parts --stop-after 1" + given, on_gpus())));
  EXPECT_TRUE(logged(fsdp(2, train + "parts --resume", on_gpus()), {"is --micro-batch 2", "--param-dtype fp16"}));
  EXPECT_TRUE(weights("parts") == weights("whole"));
}

TEST_F(GpuDefaults, ACheckpointThatRecordsNoDtypeGoesOnInFp32AndSaysThatItIsSlow) {
  folder().write(
      "least/config.json",
      R"({"model_type": "gpt2", "n_layer": 1, "n_head": 1, "n_embd": 4, "n_positions": 12, "vocab_size": 256})");
  std::filesystem::copy(FSDP_STORED_RUNS "/unrecorded-dtype", folder() / "run",
                        std::filesystem::copy_options::recursive);
  EXPECT_TRUE(logged(
      fsdp(kNoLauncher, "train --model least --data text.txt --out run --steps 2 --global-batch 6 --resume", on_gpus()),
      {"resumed from step 1", "is --micro-batch 2", "--param-dtype fp32:", "slower than --param-dtype bf16"}));
}

TEST_F(GpuDefaults, EvaluationIsInBf16UnlessToldOtherwise) {
  const auto loss = [&](const std::string& arguments) {
    const Result result = fsdp(kNoLauncher, "eval --model tiny --data text.txt --json " + arguments, on_gpus());
    EXPECT_TRUE(succeeded(result));
    return nlohmann::json::parse(result.output)["loss"].get<double>();
  };
  const double plain = loss("");
  const double exact = loss("--device cpu");
  EXPECT_EQ(plain, loss("--param-dtype bf16"));
  EXPECT_NEAR(plain, exact, exact / 256);
  const double wide = loss("--param-dtype fp32");
  EXPECT_NE(plain, wide);
  EXPECT_NEAR(wide, exact, 1e-5 * exact);
}

TEST_F(GpuDefaults, InferenceLeavesWeightsThatWouldFillTheGpuOnTheHost) {
  folder().write("deep/config.json", R"({"model_type": "llama", "num_hidden_layers": 64, "hidden_size": 128,
    "intermediate_size": 128, "num_attention_heads": 2, "vocab_size": 256})");
  const std::string generate = "generate --model deep --prompt a --tokens 2 --param-dtype bf16";
  const Result offloaded = fsdp(kNoLauncher, generate, on_gpus(20 << 20));
  EXPECT_TRUE(logged(offloaded, {"the weights stay in host memory"}));
  EXPECT_EQ(offloaded.output, fsdp(kNoLauncher, generate, on_gpus()).output);
}

TEST_F(GpuDefaults, ALongValidationRecordDoesNotShrinkTrainingsMicroBatch) {
  const auto record = [](int length) { return fmt::format(R"({{"text": "{:a>{}}"}}{})", "b", length, '\n'); };
  std::string held_out = record(1000);
  for (int i = 0; i < 15; ++i) held_out += record(10);
  folder().write("held-out.jsonl", held_out);
  const std::string job = "--model qwen-gpu --data chats.jsonl --gpu-memory 32GiB";
  EXPECT_EQ(plan(1, job + " --val-data held-out.jsonl")["settings"], plan(1, job)["settings"]);
}

TEST_F(GpuDefaults, ADeterministicRunIsOffloadedOnlyWhenItAsks) {
  const std::string job = fmt::format("{} --deterministic", kText);
  const int64_t memory = memory_for(1, job + " --offload cpu --micro-batch 1 --prefetch 0 --recompute");
  const std::string train = fmt::format("train {} --out run", job);
  EXPECT_TRUE(failed_once(fsdp(kNoLauncher, train, on_gpus(memory)), {"does not fit", "--offload cpu"}));
  EXPECT_TRUE(logged(fsdp(kNoLauncher, train + " --offload cpu", on_gpus(memory)), {"finished"}));
}

TEST_F(GpuDefaults, GenerationInBf16ContinuesALearntText) {
  ASSERT_TRUE(succeeded(train(kNoLauncher, "--steps 150 --lr 0.01")));
  const std::string generate = "generate --model run/model --prompt 'the quick' --tokens 6 --temperature 0";
  const Result result = fsdp(kNoLauncher, generate, on_gpus());
  EXPECT_EQ(result.output, "the quick brown\n");
  EXPECT_EQ(result.log.find("fp32"), std::string::npos) << result.log;
}

}  // namespace
}  // namespace fsdp::test
