#include "fsdp/nn/recompute.h"
#include "nn/fully_shard.h"
#include "tests/models/checks.h"
#include "tests/models/llama_reference.h"

namespace fsdp::models {
namespace {

using test::Rank;
using test::run_ranks;

/// The heads together are wider than the model.
const DecoderOptions kTinyLlama{.layers = 2,
                                .heads = 4,
                                .key_value_heads = 2,
                                .width = 12,
                                .head_size = 6,
                                .hidden_width = 19,
                                .context = 9,
                                .vocabulary = test::kVocabulary,
                                .rope = {.theta = 30},
                                .norm_epsilon = 1e-2F};

test::ReferenceLoss reference(const DecoderOptions& options) {
  return std::bind_front(test::llama_reference_loss, options);
}

void expect_reference(int ranks, const DecoderOptions& options, DType dtype, double tolerance) {
  run_ranks(ranks, [&](const Rank& rank) {
    test::expect_reference(rank, nn::make<Decoder>(options), reference(options), dtype, tolerance);
  });
}

class DecoderOnRanks : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(, DecoderOnRanks, testing::Values(1, 2, 3));

TEST_P(DecoderOnRanks, LossAndGradientsMatchFp64) { expect_reference(GetParam(), kTinyLlama, DType::kFloat32, 2e-5); }

TEST(Decoder, LossAndGradientsMatchFp64WithBiasesATiedHeadAndNoGqa) {
  DecoderOptions options = kTinyLlama;
  options.qkv_bias = options.output_bias = options.mlp_bias = options.tied_head = true;
  options.key_value_heads = options.heads;
  expect_reference(2, options, DType::kFloat32, 2e-5);
}

// Some 30 roundings lie on a gradient's path, and the slope is allowed four deviations of their sum.
TEST(Decoder, HalfTypesMatchToTheirPrecision) {
  expect_reference(2, kTinyLlama, DType::kBFloat16, 22 * 0x1p-8);
  expect_reference(2, kTinyLlama, DType::kFloat16, 22 * 0x1p-11);
}

TEST(Decoder, DropoutActsInTrainingOnly) {
  DecoderOptions options = kTinyLlama;
  options.attention_dropout = 0.3F;
  run_ranks(1, [&](const Rank& rank) {
    test::expect_dropout_in_training_only(rank, nn::make<Decoder>(options), reference(options));
  });
}

/// Of three sequences, each a micro-batch. A rank that is left without one runs a batch of no rows.
test::State gradients_on(int ranks, const DecoderOptions& options, DType dtype, bool recompute = false) {
  constexpr int kSequences = 3;
  test::State gradients;
  run_ranks(ranks, [&](const Rank& rank) {
    Job job = test::open_engine_job(rank, {.gradients = EngineOptions::Combine::kSum});
    nn::JobContext context(job);
    const auto model = nn::make<Decoder>(options);
    for (const auto& child : model->children()) {
      if (recompute && child->path().starts_with("model.layers.")) nn::checkpoint_activations(*child, context);
    }
    model->shard(context, {{dtype}});
    for (int round = 0; round < kSequences; round += ranks) {
      const int index = round + rank.index();
      context.seed_dropout(5, index);
      test::loss_on(model, context, index, index < kSequences ? 1 : 0).backward();
    }
    test::State mine = test::full_state(nn::engine_of(context), test::Contents::kGradients);
    if (rank.index() == 0) gradients = std::move(mine);
  });
  return gradients;
}

TEST(Decoder, GradientsHaveTheSameBitsOnAnyNumberOfRanksAndWhenRecomputed) {
  DecoderOptions options = kTinyLlama;
  options.layers = 1;
  options.attention_dropout = 0.2F;
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16}) {
    const test::State alone = gradients_on(1, options, dtype);
    for (const int ranks : {2, 4}) EXPECT_TRUE(test::states_identical(gradients_on(ranks, options, dtype), alone));
    EXPECT_TRUE(test::states_identical(gradients_on(2, options, dtype, true), alone));
  }
}

TEST(Decoder, ThePaddingTokenAloneLosesItsGradient) {
  DecoderOptions padded = kTinyLlama;
  padded.padding_token = test::sequence(0).front();
  test::State expected = gradients_on(1, kTinyLlama, DType::kFloat32);
  const auto row = expected.at("model.embed_tokens.weight").begin() + *padded.padding_token * kTinyLlama.width;
  EXPECT_NE(*row, 0);
  std::fill_n(row, kTinyLlama.width, 0);
  EXPECT_TRUE(test::states_identical(gradients_on(1, padded, DType::kFloat32), expected));
}

}  // namespace
}  // namespace fsdp::models
