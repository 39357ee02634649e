#include "tests/models/checks.h"
#include "tests/models/gpt2_reference.h"

namespace fsdp::models {
namespace {

using test::Rank;
using test::run_ranks;

constexpr Gpt2Options kTiny{
    .layers = 2, .heads = 3, .width = 15, .hidden_width = 22, .context = 9, .vocabulary = test::kVocabulary};

test::ReferenceLoss reference(const Gpt2Options& options) {
  return std::bind_front(test::gpt2_reference_loss, options);
}

void expect_reference(const Rank& rank, const Gpt2Options& options, DType dtype, double tolerance) {
  const auto model = nn::make<Gpt2>(options);
  EXPECT_EQ(model->parameters().size(), 12 * options.layers + (options.tied_head ? 4 : 5));
  test::expect_reference(rank, model, reference(options), dtype, tolerance);
}

class Gpt2OnRanks : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(, Gpt2OnRanks, testing::Values(1, 2, 3));

TEST_P(Gpt2OnRanks, LossAndGradientsMatchFp64) {
  run_ranks(GetParam(), [](const Rank& rank) { expect_reference(rank, kTiny, DType::kFloat32, 2e-5); });
}

TEST_P(Gpt2OnRanks, LossAndGradientsMatchFp64WithAnUntiedHead) {
  Gpt2Options untied = kTiny;
  untied.tied_head = false;
  run_ranks(GetParam(), [&](const Rank& rank) { expect_reference(rank, untied, DType::kFloat32, 2e-5); });
}

// Some 30 roundings lie on a gradient's path, and the slope is allowed four deviations of their sum.
TEST_P(Gpt2OnRanks, HalfTypesMatchToTheirPrecision) {
  run_ranks(GetParam(), [](const Rank& rank) { expect_reference(rank, kTiny, DType::kBFloat16, 22 * 0x1p-8); });
  run_ranks(GetParam(), [](const Rank& rank) { expect_reference(rank, kTiny, DType::kFloat16, 22 * 0x1p-11); });
}

TEST(Gpt2, EachKindOfDropoutActsInTrainingOnly) {
  for (const auto kind :
       {&Gpt2Options::embedding_dropout, &Gpt2Options::attention_dropout, &Gpt2Options::residual_dropout}) {
    Gpt2Options options = kTiny;
    options.*kind = 0.3F;
    run_ranks(1, [&](const Rank& rank) {
      test::expect_dropout_in_training_only(rank, nn::make<Gpt2>(options), reference(options));
    });
  }
}

TEST(HostGpt2, HasThePublishedNumberOfParametersWithoutAllocatingThem) {
  EXPECT_EQ(test::count_parameters(nn::make<Gpt2>()), 124'439'808);
}

}  // namespace
}  // namespace fsdp::models
