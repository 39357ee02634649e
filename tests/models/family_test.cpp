#include "fsdp/models/family.h"

#include <nlohmann/json.hpp>

#include <cmath>
#include <numbers>

#include "tests/models/checks.h"

namespace fsdp::models {
namespace {

Config config_with(std::string_view changes) {
  nlohmann::json json{{"model_type", "llama"}, {"hidden_size", 48}, {"num_attention_heads", 6}, {"vocab_size", 11}};
  json.update(nlohmann::json::parse(changes));
  return Config::parse(json.dump(), "config.json");
}

DecoderOptions options_with(std::string_view changes) {
  const Config config = config_with(changes);
  return read_decoder_options(config, *find_family(config));
}

/// Has a letter for each layer: Full, Sliding or Linear, in lower case without RoPE, and with a * for experts.
std::string layers_with(std::string_view changes) {
  std::string letters;
  for (const LayerOptions& layer : options_with(changes).by_layer) {
    letters += (layer.rope ? "FSL" : "fsl")[static_cast<int>(layer.type)];
    if (layer.sparse) letters += '*';
  }
  return letters;
}

std::vector<double> frequencies_with(std::string_view changes) {
  const DecoderOptions options = options_with(changes);
  return rope_frequencies(options.rope, options.head_size);
}

void expect_near(const std::vector<double>& actual, const std::vector<double>& expected) {
  ASSERT_EQ(actual.size(), expected.size());
  for (size_t i = 0; i < actual.size(); ++i) EXPECT_NEAR(actual[i] / expected[i], 1, 1e-12) << i;
}

TEST(HostFamily, GivesThePublishedNumbersOfParametersWithoutAllocatingThem) {
  const auto count = [](std::string_view json) {
    return test::count_parameters(make_language_model(config_with(json)));
  };
  EXPECT_EQ(test::count_parameters(nn::make<Decoder>()), 6'738'415'616);  // Llama 2 7B.
  EXPECT_EQ(count(R"({"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49152,
                      "num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": true})"),
            134'515'008);  // SmolLM2 135M.
  EXPECT_EQ(count(R"({"model_type": "qwen2", "hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24,
                      "vocab_size": 151936, "num_attention_heads": 14, "num_key_value_heads": 2,
                      "tie_word_embeddings": true, "sliding_window": 32768, "use_sliding_window": false})"),
            494'032'768);  // Qwen2 0.5B.
  const auto count_of = [](std::string_view json) {
    return test::count_parameters(make_language_model(Config::parse(json, "config.json")));
  };
  EXPECT_EQ(count_of(R"({"model_type": "mistral"})"), 7'241'732'096);
  EXPECT_EQ(count_of(R"({"model_type": "phi3"})"), 3'821'079'552);  // Phi-3 mini.
  EXPECT_EQ(count_of(R"({"model_type": "smollm3"})"), 3'075'098'624);
  EXPECT_EQ(count_of(R"({"model_type": "qwen3_moe", "num_hidden_layers": 48, "head_dim": 128})"), 30'532'122'624);
  // Gemma 3 4B's config leaves most of its language model's sizes to the defaults.
  EXPECT_EQ(count_of(R"({"model_type": "gemma3", "text_config": {"model_type": "gemma3_text", "hidden_size": 2560,
                         "intermediate_size": 10240, "num_hidden_layers": 34}})"),
            3'880'263'168);
}

TEST(HostFamily, EachLaysOutItsLayersAsTransformersDoes) {
  const auto six = [](std::string_view type, std::string_view more = "") {
    return layers_with(R"({"num_hidden_layers": 6, "num_key_value_heads": 2, "pad_token_id": null,
                           "model_type": ")" +
                       std::string(type) + '"' + std::string(more) + "}");
  };
  EXPECT_EQ(six("mistral"), "SSSSSS");
  EXPECT_EQ(six("mistral", R"(, "sliding_window": null)"), "FFFFFF");
  EXPECT_EQ(six("qwen2", R"(, "max_window_layers": 4)"), "FFFFFF");
  EXPECT_EQ(six("qwen2", R"(, "max_window_layers": 4, "use_sliding_window": true)"), "FFFFSS");
  EXPECT_EQ(six("qwen2", R"(, "max_window_layers": 0, "use_sliding_window": true)"), "SSSSSS");
  EXPECT_EQ(six("gemma3_text"), "SSSSSF");
  EXPECT_EQ(six("gemma3_text", R"(, "sliding_window_pattern": 2)"), "SFSFSF");
  EXPECT_EQ(six("smollm3"), "FFFfFF");
  EXPECT_EQ(six("qwen3_5_text"), "LLLFLL");
  EXPECT_EQ(six("qwen3_moe", R"(, "decoder_sparse_step": 2, "mlp_only_layers": [3])"), "FF*FFFF*");
}

TEST(HostFamily, YarnExtendsTheContextThatAConfigStates) {
  EXPECT_EQ(options_with(R"({"max_position_embeddings": 40960, "rope_scaling": {"rope_type": "yarn", "factor": 4,
                             "original_max_position_embeddings": 32768}})")
                .context,
            131072);
}

TEST(HostFamily, EachSpellingOfRopeGivesItsFrequencies) {
  expect_near(frequencies_with(R"({"rope_scaling": null})"), {1, 0.1, 0.01, 0.001});
  expect_near(frequencies_with(R"({"rope_theta": 16})"), {1, 0.5, 0.25, 0.125});
  for (const char* linear : {R"({"rope_theta": 16.0, "rope_scaling": {"type": "linear", "factor": 4}})",
                             R"({"rope_theta": 16, "rope_scaling": {"rope_type": "linear", "factor": 4.0}})",
                             R"({"rope_theta": 9, "rope_scaling": {},
                                 "rope_parameters": {"rope_type": "linear", "factor": 4, "rope_theta": 16}})"}) {
    expect_near(frequencies_with(linear), {0.25, 0.125, 0.0625, 0.03125});
  }
}

TEST(HostFamily, Llama3KeepsFastPairsStretchesSlowOnesAndBlendsTheRest) {
  // In 100 positions the pairs make 15.9, 1.59, 0.159 and 0.0159 turns.
  const double kept = (10 / (2 * std::numbers::pi) - 1) / 3;
  expect_near(frequencies_with(R"({"rope_scaling": {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1,
                                   "high_freq_factor": 4, "original_max_position_embeddings": 100}})"),
              {1, 0.1 * kept + 0.1 / 8 * (1 - kept), 0.01 / 8, 0.001 / 8});
}

TEST(HostFamily, ThePaddingTokenIsAnIndexAsInPython) {
  const auto padding = [](std::string_view json) { return options_with(json).padding_token; };
  EXPECT_EQ(padding(R"({"pad_token_id": null})"), std::nullopt);
  EXPECT_EQ(padding(R"({"pad_token_id": 0})"), 0);
  EXPECT_EQ(padding(R"({"pad_token_id": -1})"), 10);
}

TEST(HostFamily, ValuesThatAreWrongOrUnsupportedAreNamed) {
  const std::vector<std::pair<std::string_view, std::string_view>> cases{
      {R"({"model_type": "gemma2"})", "model_type is 'gemma2'"},
      {R"({"model_type": "gemma3", "text_config": {"model_type": "llama"}})", "text_config.model_type is 'llama'"},
      {R"({"model_type": "gemma3", "text_config": {"final_logit_softcapping": 30}})", "text_config.final_logit_soft"},
      {R"({"model_type": "gemma3_text", "rope_parameters": {"rope_theta": 5}})", "rope_parameters.rope_theta"},
      {R"({"model_type": "phi3", "rope_scaling": {"type": "linear", "factor": 2}})", "default or longrope"},
      {R"({"model_type": "phi3", "pad_token_id": 0, "partial_rotary_factor": 0.4})", "leaves RoPE 3 of"},
      {R"({"model_type": "qwen3_moe", "num_key_value_heads": 2, "num_experts": 4})", "at most num_experts"},
      {R"({"model_type": "mistral", "num_key_value_heads": 2, "layer_types": ["full_attention"]})", "each of the 32"},
      {R"({"hidden_act": "relu"})", "hidden_act is 'relu'"},
      {R"({"use_bidirectional_attention": true})", "use_bidirectional_attention"},
      {R"({"quantization_config": {"bits": 4}})", "quantization_config"},
      {R"({"use_sliding_window": true})", "use_sliding_window is 'true'"},
      {R"({"model_type": "qwen2", "layer_types": ["full_attention", "sliding_attention"]})", "for layer 1"},
      {R"({"layer_types": [1]})", "a list of strings"},
      {R"({"partial_rotary_factor": 0.5})", "partial_rotary_factor is '0.5'"},
      {R"({"rope_parameters": {"partial_rotary_factor": 0.5}})", "rope_parameters.partial_rotary_factor"},
      {R"({"rope_parameters": {"full_attention": {"rope_theta": 5}}})", "rope_parameters.full_attention"},
      {R"({"rope_parameters": {"rope_type": "yarn", "llama_4_scaling_beta": 1}})", "llama_4_scaling_beta"},
      {R"({"rope_scaling": {"type": "longrope", "short_factor": [1], "long_factor": [1]}})", "each have 4 numbers"},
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

TEST(HostFamily, FilesMayLeaveOutThePrefixAndHoldTheFrequencies) {
  const auto model = make_language_model(config_with(R"({"num_hidden_layers": 1})"));
  EXPECT_EQ(model->parameter_name("norm.weight"), "model.norm.weight");
  EXPECT_EQ(model->parameter_name("lm_head.weight"), "lm_head.weight");
  EXPECT_EQ(model->parameter_name("model.layers.0.self_attn.rotary_emb.inv_freq"), std::nullopt);
}

TEST(HostFamily, AMultimodalModelHasThePublishedNamesAndKeepsItsOtherPartsOnlyWhenAsked) {
  const Config config = Config::parse(R"({"model_type": "gemma3", "text_config": {"num_hidden_layers": 1}})", "config");
  const auto model = make_decoder(config, *find_family(config));
  for (const char* stored : {"language_model.model.norm.weight", "model.language_model.norm.weight"}) {
    EXPECT_EQ(model->parameter_name(stored), "language_model.model.norm.weight");
  }
  EXPECT_EQ(model->parameter_name("lm_head.weight"), "language_model.lm_head.weight");
  EXPECT_EQ(model->parameter_name("vision_tower.patches"), std::nullopt);

  const int64_t before = test::count_parameters(model);
  model->keep_other_parts(
      {{"vision_tower.patches", {{2, 3}, DType::kBFloat16}}, {"lm_head.weight", {{5}, DType::kFloat32}}});
  EXPECT_EQ(model->parameter_name("vision_tower.patches"), "vision_tower.patches");
  EXPECT_EQ(model->parameters().back().name(), "vision_tower.patches");
  EXPECT_FALSE(model->parameters().back().trainable());
  EXPECT_EQ(test::count_parameters(model->twin()), before + 6);
}

}  // namespace
}  // namespace fsdp::models
