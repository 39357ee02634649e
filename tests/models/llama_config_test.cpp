#include <nlohmann/json.hpp>

#include <cmath>
#include <numbers>

#include "fsdp/models/llama.h"
#include "tests/models/checks.h"

namespace fsdp::models {
namespace {

Config config_with(std::string_view changes) {
  nlohmann::json json{{"model_type", "llama"}, {"hidden_size", 48}, {"num_attention_heads", 6}, {"vocab_size", 11}};
  json.update(nlohmann::json::parse(changes));
  return Config::parse(json.dump(), "config.json");
}

std::vector<double> frequencies_with(std::string_view changes) {
  const LlamaOptions options = read_llama_options(config_with(changes));
  return rope_frequencies(options.rope, options.head_size);
}

void expect_near(const std::vector<double>& actual, const std::vector<double>& expected) {
  ASSERT_EQ(actual.size(), expected.size());
  for (size_t i = 0; i < actual.size(); ++i) EXPECT_NEAR(actual[i] / expected[i], 1, 1e-12) << i;
}

TEST(HostLlamaConfig, GivesThePublishedNumbersOfParametersWithoutAllocatingThem) {
  const auto count = [](std::string_view json) {
    return test::count_parameters(make_language_model(config_with(json)));
  };
  EXPECT_EQ(test::count_parameters(nn::make<Llama>()), 6'738'415'616);  // Llama 2 7B.
  EXPECT_EQ(count(R"({"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49152,
                      "num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": true})"),
            134'515'008);  // SmolLM2 135M.
  EXPECT_EQ(count(R"({"model_type": "qwen2", "hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24,
                      "vocab_size": 151936, "num_attention_heads": 14, "num_key_value_heads": 2,
                      "tie_word_embeddings": true, "sliding_window": 32768, "use_sliding_window": false})"),
            494'032'768);  // Qwen2 0.5B.
}

TEST(HostLlamaConfig, EachSpellingOfRopeGivesItsFrequencies) {
  expect_near(frequencies_with(R"({"rope_scaling": null})"), {1, 0.1, 0.01, 0.001});
  expect_near(frequencies_with(R"({"rope_theta": 16})"), {1, 0.5, 0.25, 0.125});
  for (const char* linear : {R"({"rope_theta": 16.0, "rope_scaling": {"type": "linear", "factor": 4}})",
                             R"({"rope_theta": 16, "rope_scaling": {"rope_type": "linear", "factor": 4.0}})",
                             R"({"rope_theta": 9, "rope_scaling": {},
                                 "rope_parameters": {"rope_type": "linear", "factor": 4, "rope_theta": 16}})"}) {
    expect_near(frequencies_with(linear), {0.25, 0.125, 0.0625, 0.03125});
  }
}

TEST(HostLlamaConfig, Llama3KeepsFastPairsStretchesSlowOnesAndBlendsTheRest) {
  // In 100 positions the pairs make 15.9, 1.59, 0.159 and 0.0159 turns.
  const double kept = (10 / (2 * std::numbers::pi) - 1) / 3;
  expect_near(frequencies_with(R"({"rope_scaling": {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1,
                                   "high_freq_factor": 4, "original_max_position_embeddings": 100}})"),
              {1, 0.1 * kept + 0.1 / 8 * (1 - kept), 0.01 / 8, 0.001 / 8});
}

TEST(HostLlamaConfig, ThePaddingTokenIsAnIndexAsInPython) {
  const auto padding = [](std::string_view json) { return read_llama_options(config_with(json)).padding_token; };
  EXPECT_EQ(padding(R"({"pad_token_id": null})"), std::nullopt);
  EXPECT_EQ(padding(R"({"pad_token_id": 0})"), 0);
  EXPECT_EQ(padding(R"({"pad_token_id": -1})"), 10);
}

TEST(HostLlamaConfig, ValuesThatAreWrongOrUnsupportedAreNamed) {
  const std::vector<std::pair<std::string_view, std::string_view>> cases{
      {R"({"model_type": "mistral"})", "model_type is 'mistral'"},
      {R"({"hidden_act": "gelu"})", "hidden_act is 'gelu'"},
      {R"({"pretraining_tp": 2})", "pretraining_tp is '2'"},
      {R"({"quantization_config": {"bits": 4}})", "quantization_config"},
      {R"({"model_type": "qwen2", "use_sliding_window": true})", "use_sliding_window is 'true'"},
      {R"({"model_type": "qwen2", "layer_types": ["full_attention", "sliding_attention"]})", "layer_types"},
      {R"({"layer_types": [1]})", "a list of strings"},
      {R"({"partial_rotary_factor": 0.5})", "partial_rotary_factor is '0.5'"},
      {R"({"rope_parameters": {"partial_rotary_factor": 0.5}})", "rope_parameters.partial_rotary_factor"},
      {R"({"rope_parameters": {"full_attention": {"rope_theta": 5}}})", "rope_parameters.full_attention"},
      {R"({"rope_parameters": {"rope_type": "yarn", "factor": 2}})", "rope_parameters.rope_type is 'yarn'"},
      {R"({"rope_scaling": {"type": "dynamic", "factor": 2}})", "rope_scaling.type is 'dynamic'"},
      {R"({"rope_scaling": {"type": "linear"}})", "rope_scaling.factor is missing"},
      {R"({"rope_scaling": {"type": "llama3", "factor": 2, "low_freq_factor": 4, "high_freq_factor": 4}})",
       "rope_scaling.high_freq_factor"},
      {R"({"rope_scaling": "linear"})", "an object"},
      {R"({"rope_theta": 0})", "rope_theta is '0'"},
      {R"({"num_key_value_heads": 4})", "num_key_value_heads, which is 4"},
      {R"({"hidden_size": 50})", "hidden_size is 50"},
      {R"({"hidden_size": 42})", "is 7, and must be even"},
      {R"({"head_dim": 1000000})", "head_dim"},
      {R"({"pad_token_id": 11})", "pad_token_id is '11'"},
      {R"({"attention_dropout": 1})", "attention_dropout"}};
  for (const auto& each : cases) {
    EXPECT_TRUE(test::fails_with([&] { make_language_model(config_with(each.first)); }, {"config.json", each.second}));
  }
}

TEST(HostLlamaConfig, FilesMayLeaveOutThePrefixAndHoldTheFrequencies) {
  const auto model = make_language_model(config_with(R"({"num_hidden_layers": 1})"));
  EXPECT_EQ(model->parameter_name("norm.weight"), "model.norm.weight");
  EXPECT_EQ(model->parameter_name("lm_head.weight"), "lm_head.weight");
  EXPECT_EQ(model->parameter_name("model.layers.0.self_attn.rotary_emb.inv_freq"), std::nullopt);
}

}  // namespace
}  // namespace fsdp::models
