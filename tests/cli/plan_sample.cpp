#include "tests/cli/plan_sample.h"

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include <random>

#include "tests/data/image_files.h"

namespace fsdp::test {
namespace {

struct Sample {
  int ranks;
  std::string arguments;
};

Sample draw(int index) {
  std::mt19937 generator(index);
  const auto any = [&](const std::vector<std::string>& choices) { return " " + choices[generator() % choices.size()]; };
  const int ranks = static_cast<int>(1 + generator() % 4);
  const bool images = index % 3 == 2;
  std::string arguments = index % 3 == 0 ? "--model wide" : images ? "--model resnet8 --data digits" : "--model llama";
  if (!images) {
    arguments += any({"--data text.txt", "--data text.txt --seq-len 33", "--data records.jsonl"});
    arguments += any({"", "--dropout 0.1"});
  }
  arguments += std::array{" --offload none", " --offload cpu", " --offload disk"}.at(index / 3 % 3);
  for (const std::vector<std::string>& choices : std::vector<std::vector<std::string>>{
           {"--steps 1", "--steps 2", "--steps 5", "--steps 5"},
           {"--global-batch 4", "--global-batch 7", "--global-batch 13"},
           {"", "--micro-batch 1", "--micro-batch 2", "--micro-batch 3"},
           {"", "--param-dtype bf16", "--param-dtype bf16 --reduce-dtype bf16", "--reduce-dtype fp16"},
           {"", "--recompute"},
           {"", "--no-reshard"},
           {"", "", "--prefetch 0", "--prefetch 2"},
           {"", "", "--optimizer sgd"},
           {"", "--deterministic"},
           {"", "", "--freeze '*1.*'"},
           {"", "", "--val-fraction 0.3", "--val-fraction 0.3 --eval-every 2"},
           {"", "", ranks % 2 == 0 ? "--shard-size 2" : "--shard-size 1"}}) {
    arguments += any(choices);
  }
  if (index % 4 == 1) arguments += " --no-shared-shards";
  if (!images) arguments += any({"", "", "--lora 5", "--lora 2 --quantize nf4"});
  if (!images && arguments.find("sgd") == std::string::npos) arguments += any({"", "--optimizer muon"});
  if (const size_t records = arguments.find("records");
      records != std::string::npos && arguments.find("dropout") == std::string::npos) {
    arguments.replace(records, std::size("records") - 1, any({"records", "pairs", "pairs"}).substr(1));
  }
  return {ranks, arguments};
}

}  // namespace

PlanTest::PlanTest() {
  folder().write("wide/config.json", R"({"model_type": "gpt2", "n_layer": 3, "n_head": 2, "n_embd": 70,
      "n_positions": 100, "vocab_size": 301, "eos_token_id": 0})");
  folder().write("llama/config.json", R"({"model_type": "llama", "num_hidden_layers": 3, "num_attention_heads": 4,
      "num_key_value_heads": 2, "hidden_size": 64, "intermediate_size": 150, "max_position_embeddings": 128,
      "vocab_size": 260, "eos_token_id": 0})");
  std::string records;
  for (const int32_t length : random_ids(30, 95, 1))
    records += fmt::format(R"({{"text": "{:a>{}}"}}{})", "b", length + 2, '\n');
  folder().write("records.jsonl", records);
  std::string pairs;
  for (const int32_t length : random_ids(30, 60, 3)) {
    pairs += fmt::format(R"({{"prompt": "{:q>{}}", "chosen": "{:a>{}}", "rejected": "{:b>{}}"}}{})", ":",
                         length % 7 + 2, ".", length + 1, ".", length * 5 % 61 + 1, '\n');
  }
  folder().write("pairs.jsonl", pairs);

  constexpr uint32_t kImages = 30;
  std::string pixels, labels;
  for (const int32_t value : random_ids(int64_t{kImages} * 9 * 12, 256, 2)) pixels += static_cast<char>(value);
  for (uint32_t image = 0; image < kImages; ++image) labels += static_cast<char>(image % 3);
  folder().write("digits/train-images-idx3-ubyte", idx({kImages, 9, 12}, pixels));
  folder().write("digits/train-labels-idx1-ubyte", idx({kImages}, labels));
}

nlohmann::json PlanTest::plan(int ranks, const std::string& arguments) const {
  const Result result = fsdp(kNoLauncher, fmt::format("plan --json --threads 1 --ranks {} {}", ranks, arguments));
  EXPECT_TRUE(succeeded(result)) << arguments;
  return nlohmann::json::parse(result.output);
}

int64_t PlanTest::measure_peak(int ranks, const std::string& arguments, const std::string& prefix) const {
  EXPECT_TRUE(
      succeeded(fsdp(ranks == 1 ? kNoLauncher : ranks, "train --out run --overwrite --threads 1 " + arguments, prefix)))
      << arguments;
  return metrics("run").back()["peak_bytes"];
}

void PlanTest::expect_true_plans(const std::string& device, const std::string& prefix, int first, int count) const {
  for (int index = first; index < first + count; ++index) {
    const auto [ranks, settings] = draw(index);
    const std::string arguments = fmt::format("{} --device {}", settings, device);
    SCOPED_TRACE(fmt::format("sample {}, on {} ranks: {}", index, ranks, arguments));
    const int64_t planned = plan(ranks, arguments)["peak_bytes"];
    const int64_t measured = measure_peak(ranks, arguments, prefix);
    EXPECT_LE(measured, planned);
    EXPECT_GE(measured, planned - planned / 50);
  }
}

}  // namespace fsdp::test
