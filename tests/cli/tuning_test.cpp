// --lora, --quantize, --optimizer muon and preferences, as runs: their folders, their resumes and their plans.
#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "tests/cli/plan_sample.h"

namespace fsdp::test {
namespace {

class Tuning : public PlanTest {
 protected:
  void SetUp() override {
    ASSERT_TRUE(succeeded(train(kNoLauncher, "--model llama --seq-len 16 --out base --export-dtype bf16")));
  }

  Result tune(int ranks, const std::string& arguments) const {
    return train(
        ranks,
        "--model base/model --data records.jsonl --global-batch 5 --micro-batch 2 --steps 4 --lr 0.01 " + arguments);
  }
  Result resume(int ranks, const std::string& arguments) const { return fsdp(ranks, "train --resume " + arguments); }
  std::string adapter(const Path& run) const {
    return file_contents(folder() / run / "adapter/adapter_model.safetensors");
  }
};

TEST_F(Tuning, EachMethodWritesTheSameBytesOnAnyRanksAndAcrossAResume) {
  for (const std::string method :
       {"--lora 3 --quantize nf4 --lora-dropout 0.1", "--optimizer muon", "--data pairs.jsonl --val-fraction 0.2",
        "--data pairs.jsonl --lora 2 --optimizer muon"}) {
    SCOPED_TRACE(method);
    ASSERT_TRUE(succeeded(tune(kNoLauncher, method + " --overwrite --out one")));
    ASSERT_TRUE(succeeded(tune(2, method + " --overwrite --stop-after 2 --recompute --offload disk")));
    const Result resumed = resume(3, "--out run --offload none");
    ASSERT_TRUE(succeeded(resumed));
    EXPECT_EQ(resumed.log.find("scoring"), std::string::npos) << resumed.log;
    EXPECT_EQ(resumed.log.find("other settings"), std::string::npos) << resumed.log;
    EXPECT_TRUE(weights("run") == weights("one"));
    EXPECT_EQ(metrics("run").back()["loss"], metrics("one").back()["loss"]);
    // A run without LoRA takes away the adapter of the one that it overwrites.
    const bool lora = method.find("--lora") != std::string::npos;
    EXPECT_EQ(present(folder() / "run/adapter"), lora);
    EXPECT_TRUE(!lora || adapter("run") == adapter("one"));
  }
}

TEST_F(Tuning, ALoraRunNeedsItsOwnBaseAndNeverReplacesIt) {
  ASSERT_TRUE(succeeded(tune(2, "--lora 3 --stop-after 2")));
  EXPECT_TRUE(failed_once(resume(kNoLauncher, "--out run --lora 4"), {"--lora is 'rank 4"}));
  EXPECT_TRUE(failed_once(resume(kNoLauncher, "--out run --quantize nf4"), {"--quantize is 'nf4'"}));
  EXPECT_TRUE(failed_once(tune(kNoLauncher, "--lora 3 --out base --overwrite"), {"without its base", "another --out"}));
  EXPECT_NE(fsdp(kNoLauncher, "inspect run").output.find("base: 30 arrays, left out"), std::string::npos);

  ASSERT_TRUE(
      succeeded(train(kNoLauncher, "--model llama --seq-len 16 --out base --export-dtype bf16 --seed 1 --overwrite")));
  EXPECT_TRUE(failed_once(resume(2, "--out run"), {"holds another run"}));
  EXPECT_TRUE(
      failed_once(fsdp(kNoLauncher, "export run merged"), {"another model than the run started from", "--adapter"}));
  EXPECT_TRUE(succeeded(fsdp(kNoLauncher, "export run alone --adapter")));
  EXPECT_TRUE(
      failed_once(fsdp(kNoLauncher, "export alone merged"), {"has other weights now", "base_model_name_or_path"}));
}

TEST_F(Tuning, AnAdapterOfTheUsersOwnIsNeverReplaced) {
  folder().write("run/adapter/adapter_config.json", "{}");
  EXPECT_TRUE(failed_once(tune(kNoLauncher, "--lora 3"), {"adapter_config.json is in the way"}));
  EXPECT_TRUE(succeeded(tune(kNoLauncher, "")));
  EXPECT_EQ(file_contents(folder() / "run/adapter/adapter_config.json"), "{}");
}

TEST_F(Tuning, AnEarlierAdapterNeverPassesForALaterRunsResult) {
  ASSERT_TRUE(succeeded(tune(kNoLauncher, "--lora 3")));
  ASSERT_TRUE(succeeded(fsdp(kNoLauncher, "export run alone --adapter")));
  EXPECT_TRUE(failed_once(tune(kNoLauncher, "--model alone --out alone"), {"is an adapter's folder"}));
  ASSERT_TRUE(succeeded(tune(kNoLauncher, "--overwrite --stop-after 2")));
  EXPECT_TRUE(failed_once(fsdp(kNoLauncher, "export run stale --adapter"), {"has no adapter"}));
}

TEST_F(Tuning, DpoScoresNewValidationDataWithTheStartingWeights) {
  const std::string pairs = file_contents(folder() / "pairs.jsonl");
  folder().write("few.jsonl", pairs.substr(0, pairs.find('\n', pairs.size() / 4)));
  ASSERT_TRUE(succeeded(tune(2, "--data pairs.jsonl --val-data few.jsonl --out one")));
  ASSERT_TRUE(succeeded(tune(2, "--data pairs.jsonl --stop-after 2")));
  ASSERT_TRUE(succeeded(resume(2, "--out run --val-data few.jsonl")));
  EXPECT_EQ(metrics("run").back()["val_reward_margin"], metrics("one").back()["val_reward_margin"]);
  EXPECT_GT(metrics("run").back()["val_reward_margin"], 0);
}

TEST_F(Tuning, OptionsThatWouldDoNothingAreRefused) {
  folder().write("mixed.jsonl", file_contents(folder() / "pairs.jsonl") + file_contents(folder() / "records.jsonl"));
  using Case = std::pair<const char*, const char*>;
  for (const auto& [arguments, message] :
       {Case{"--lora-alpha 8", "Add --lora"}, Case{"--quantize nf4", "Add LoRA, or freeze"},
        Case{"--lora 2 --lora-targets q_proj,qproj", "'qproj' matches no linear layer"},
        Case{"--model wide --lora 2 --lora-targets lm_head", "shares its weight"},
        Case{"--dpo-beta 0.2", "'chosen' and 'rejected'"}, Case{"--data pairs.jsonl --dropout 0.1", "without dropout"},
        Case{"--data pairs.jsonl --lora 2 --lora-dropout 0.1", "without dropout"},
        Case{"--data mixed.jsonl", "separate files"},
        Case{"--data pairs.jsonl --val-data records.jsonl", "only one of --data and --val-data"},
        Case{"--data pairs.jsonl --seq-len 1", "no pair whose answers"},
        Case{"--model resnet8 --data digits --optimizer muon", "--optimizer adamw"}}) {
    EXPECT_TRUE(failed_once(tune(kNoLauncher, arguments), {message})) << arguments;
  }
  EXPECT_TRUE(failed_once(fsdp(kNoLauncher, "eval --model base/model --data pairs.jsonl"), {"completion=chosen"}));
  EXPECT_TRUE(failed_once(fsdp(kNoLauncher, "export base out --adapter"), {"has no adapter"}));
}

TEST_F(PlanTest, FitsQloraOfLlama3OnSmallGpus) {
  constexpr const char* kLlama3 =
      R"({{"model_type": "llama", "num_hidden_layers": {}, "hidden_size": {}, "intermediate_size": {},
      "num_attention_heads": {}, "num_key_value_heads": 8, "vocab_size": 128256, "torch_dtype": "bfloat16"}})";
  folder().write("8b/config.json", fmt::format(kLlama3, 32, 4096, 14336, 32));
  folder().write("70b/config.json", fmt::format(kLlama3, 80, 8192, 28672, 64));
  const std::string qlora =
      " --device cuda --gpu-memory 79GiB --lora 16 --quantize nf4 --recompute --seq-len 1024 --micro-batch 1 --offload "
      "none";
  EXPECT_LE(plan(1, "--model 8b" + qlora)["peak_bytes"], int64_t{9} << 30);
  EXPECT_LE(plan(4, "--model 70b" + qlora)["peak_bytes"], int64_t{20} << 30);
}

}  // namespace
}  // namespace fsdp::test
