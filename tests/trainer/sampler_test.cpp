#include "trainer/tools/sampler.h"

#include <cmath>

#include "runtime/hash.h"
#include "tests/support/expect.h"

namespace fsdp::trainer {
namespace {

/// Draws from the probabilities 0.1, 0.4, 0.2 and 0.3, and from a token that is ruled out.
void expect_shares(const Sampler& sampler, const std::vector<double>& expected,
                   const std::vector<int32_t>& earlier = {}) {
  constexpr int kDraws = 4000;
  const std::vector<float> logits{std::log(0.1F), std::log(0.4F), std::log(0.2F), std::log(0.3F), -INFINITY};
  std::vector<double> shares(logits.size());
  for (uint64_t i = 0; i < kDraws; ++i) shares.at(sampler.draw(logits, earlier, derive_key(1, i))) += 1.0 / kDraws;
  for (size_t token = 0; token < shares.size(); ++token) {
    const double share = expected.at(token);
    EXPECT_NEAR(shares[token], share, 4 * std::sqrt(share * (1 - share) / kDraws) + 1e-9) << token;
  }
}

TEST(HostSampler, DrawsWithTheProbabilitiesThatEachFilterLeaves) {
  expect_shares({}, {0.1, 0.4, 0.2, 0.3, 0});
  expect_shares({.temperature = 0}, {0, 1, 0, 0, 0});
  expect_shares({.temperature = 0.5}, {1 / 30.0, 16 / 30.0, 4 / 30.0, 9 / 30.0, 0});
  expect_shares({.top_k = 2}, {0, 4 / 7.0, 0, 3 / 7.0, 0});
  expect_shares({.top_p = 0.75}, {0, 4 / 9.0, 2 / 9.0, 3 / 9.0, 0});
  expect_shares({.top_k = 3, .top_p = 0.75}, {0, 4 / 7.0, 0, 3 / 7.0, 0});
  expect_shares({.top_p = 0}, {0, 1, 0, 0, 0});
  expect_shares({.min_p = 0.45}, {0, 4 / 9.0, 2 / 9.0, 3 / 9.0, 0});
  expect_shares({.repetition_penalty = 2}, {10 / 76.0, 16 / 76.0, 20 / 76.0, 30 / 76.0, 0}, {1, 1});
}

TEST(HostSampler, TakesFromTheGenerationConfigWhatIsNotGiven) {
  std::vector<std::string> warnings;
  const Logger log = Logger::to([&](const std::string& line) { warnings.push_back(line); }, 0);
  const auto resolve = [&](std::string_view json, const SamplingOptions& given = {}) {
    return Sampler::resolve(given, models::Config::parse(json, "generation_config.json"), 0.8, log).describe();
  };
  EXPECT_EQ(resolve("{}"), "--temperature 0.8");
  EXPECT_EQ(resolve(R"({"do_sample": false, "temperature": 0.6})"), "--temperature 0");
  EXPECT_EQ(resolve(R"({"do_sample": true})"), "--temperature 1 --top-k 50");
  constexpr const char* kQwen = R"({"do_sample": true, "temperature": 0.6, "top_k": 20, "top_p": 0.95,
                                    "repetition_penalty": 1.1})";
  EXPECT_EQ(resolve(kQwen), "--temperature 0.6 --top-k 20 --top-p 0.95 --repetition-penalty 1.1");
  EXPECT_EQ(resolve(kQwen, {.top_k = 0, .repetition_penalty = 1}), "--temperature 0.6 --top-p 0.95");
  EXPECT_TRUE(test::fails_with([&] { resolve(R"({"do_sample": false})", {.top_k = 5}); }, {"Add --temperature"}));
  EXPECT_TRUE(test::fails_with([&] { resolve("{}", {.top_p = 1.5}); }, {"--top-p is 1.5"}));
  EXPECT_TRUE(warnings.empty());
  resolve(R"({"num_beams": 4, "typical_p": 1.0})");
  ASSERT_EQ(warnings.size(), 1);
  EXPECT_TRUE(warnings[0].ends_with("generation_config.json sets num_beams, which is not applied"));
}

}  // namespace
}  // namespace fsdp::trainer
