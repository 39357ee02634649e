#include <random>

#include "fsdp/models/family.h"
#include "fsdp/nn/modes.h"
#include "tests/models/checks.h"

namespace fsdp::models {
namespace {

/// Each has something that a cache could get wrong: learned positions, a window with two RoPEs, frequencies that change
/// with the length, a state that cannot be rewound, and experts.
class PredictorOf : public testing::TestWithParam<const char*> {};
INSTANTIATE_TEST_SUITE_P(
    , PredictorOf,
    testing::Values(R"({"model_type": "gpt2"})",
                    R"({"model_type": "gemma3_text", "sliding_window": 3, "sliding_window_pattern": 2})",
                    R"({"model_type": "phi3", "original_max_position_embeddings": 6, "rope_scaling":
                        {"type": "longrope", "short_factor": [1, 1.5], "long_factor": [3, 7]}})",
                    R"({"model_type": "qwen3_5_text", "full_attention_interval": 2, "partial_rotary_factor": 0.5,
                        "linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 3,
                        "linear_value_head_dim": 5})",
                    R"({"model_type": "qwen3_moe", "num_experts": 3, "num_experts_per_tok": 2,
                        "moe_intermediate_size": 5})"),
    [](const auto& each) { return Config::parse(each.param, "config").text("model_type", ""); });

TEST_P(PredictorOf, GivesTheLogitsOfAWholePassHoweverTheSequenceGrowsShrinksOrOutgrowsTheContext) {
  const Config config =
      Config::parse(GetParam(), "config")
          .with_defaults(
              R"({"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "hidden_size": 8, "head_dim": 4,
          "intermediate_size": 11, "max_position_embeddings": 12, "vocab_size": 29, "pad_token_id": null,
          "initializer_range": 0.4})");
  test::run_jobs(2, [&](Job& job) {
    nn::JobContext context(job);
    const auto model = make_language_model(config);
    model->shard(context);
    model->eval();
    Predictor predictor(context, model);
    std::mt19937 random(3);
    std::vector<int32_t> tokens;
    for (const auto& [kept, added] :
         {std::pair{0, 3}, {3, 1}, {4, 0}, {4, 2}, {6, 1}, {7, 2}, {5, 1}, {2, 9}, {11, 1}, {12, 2}}) {
      tokens.resize(kept);
      for (int i = 0; i < added; ++i) tokens.push_back(static_cast<int32_t>(random() % test::kVocabulary));
      const nn::NoGrad no_grad(context);
      const std::span seen = std::span(tokens).last(std::min<size_t>(tokens.size(), 12));
      const nn::Variable all = model(nn::Variable(context, seen, {1, std::ssize(seen)}));
      const std::vector<float> expected = nn::slice(all, std::ssize(seen) - 1, 1, /*dim=*/1).to_vector();
      EXPECT_TRUE(test::all_close(predictor.next_logits(tokens), std::vector<double>(expected.begin(), expected.end()),
                                  1e-5, 1e-5))
          << kept << " + " << added;
    }
  });
}

}  // namespace
}  // namespace fsdp::models
