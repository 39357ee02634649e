// GPT-2 trains on emulated GPUs as it does on the CPU, in whatever order the GPUs run their streams.
#include "data/text_datasets.h"
#include "fsdp/models/gpt2.h"
#include "tests/platform/emulated.h"
#include "tests/support/jobs.h"
#include "trainer/loop.h"

namespace fsdp::test {
namespace {

constexpr int64_t kLength = 5;
constexpr int64_t kSteps = 3;
constexpr models::Gpt2Options kModel{.layers = 3,
                                     .heads = 2,
                                     .width = 14,
                                     .context = 7,
                                     .vocabulary = 23,
                                     .init_deviation = 0.3F,
                                     .residual_dropout = 0.1F};

/// With SGD, since Adam would hide a gradient of the wrong size. Each step has two or more micro-batches on each rank.
class TrainingRun {
 public:
  explicit TrainingRun(const Rank& rank)
      : job_(open_engine_job(rank, {.seed = 3, .gradients = EngineOptions::Combine::kSum})),
        loop_(context_, sharded_task(),
              {.steps = kSteps,
               .global_batch = 7,
               .micro_batch = 2,
               .rule = Sgd{.momentum = 0.9},
               .schedule = {.lr = 0.1},
               .clip = 1}) {}

  StepMetrics step(int64_t number) { return loop_.step(number); }
  State weights() { return full_state(nn::engine_of(context_)); }

 private:
  trainer::Task sharded_task() {
    auto model = nn::make<models::Gpt2>(kModel);
    model->shard(context_, {});
    const data::TokenStream tokens(random_ids(200, kModel.vocabulary, 1), "data");
    return {.objective = detail::bind_objective(model, CrossEntropy()),
            .training = std::make_shared<data::StreamDataset>(tokens, kLength, kModel.vocabulary)};
  }

  Job job_;
  nn::JobContext context_{job_};
  trainer::TrainingLoop loop_;
};

/// The final weights, and each step's loss and gradient norm.
State train(int ranks, const PlatformOptions& options) {
  State result;
  const auto body = [&](const Rank& rank) {
    TrainingRun run(rank);
    std::vector<float> metrics;
    for (int64_t number = 1; number <= kSteps; ++number) {
      const StepMetrics step = run.step(number);
      metrics.insert(metrics.end(), {static_cast<float>(step.loss), step.grad_norm});
    }
    State state = run.weights();
    state["metrics"] = metrics;
    if (rank.index() == 0) result = state;
  };
  run_on_gpus(ranks, body, options);
  return result;
}

class Training : public Emulated, public testing::WithParamInterface<int> {};
INSTANTIATE_TEST_SUITE_P(, Training, testing::Values(1, 2, 3));

// The devices round sums in different orders. Three steps leave a few units in the last place of fp32, on weights of
// about 0.3, where a lost or stale contribution would leave 1e-3 or NaN.
constexpr double kRelative = 1e-5;
constexpr double kAbsolute = 1e-6;

TEST_P(Training, MatchesTheCpuUnderEverySchedule) {
  const ExactState expected = widen(train(1, {.device = DeviceChoice::kCpu}));
  for_each_schedule([&] { EXPECT_TRUE(states_close(train(GetParam(), {}), expected, kRelative, kAbsolute)); });
}

TEST_P(Training, InRankOrderGivesTheBitsOfOneGpuUnderEverySchedule) {
  const State expected = train(1, {.deterministic = true});
  // Overlapping calls, so that no order between communicators stands in for a missing wait.
  const ScopedVariable order("NCCL_LAUNCH_ORDER_IMPLICIT", "1");
  for_each_schedule([&] { EXPECT_TRUE(states_identical(train(GetParam(), {.deterministic = true}), expected)); });
}

TEST_P(Training, RanksThatShareAGpuGiveTheBitsOfOneRank) {
  const State expected = train(1, {.deterministic = true});
  for (const uint64_t seed : {0, 1, 11}) {
    emulator::reset({.seed = seed, .gpus = 1});
    EXPECT_TRUE(states_identical(train(GetParam(), {}), expected)) << "seed " << seed;
  }
}

TEST_P(Training, AWarmStepAllocatesNothingAndWaitsOnlyToReadItsTwoMetrics) {
  for (const bool deterministic : {false, true}) {
    const auto body = [](const Rank& rank) {
      const auto counters = [&] { return emulator::counters(rank.index()); };
      const Tensor scalar = Tensor::empty(rank.device(), {}, DType::kFloat32);
      const int64_t at_start = counters().synchronizations;
      to_host<float>(rank.device(), scalar);
      const int64_t per_read = counters().synchronizations - at_start;

      TrainingRun run(rank);
      run.step(1);
      const emulator::Counters warm = counters();
      run.step(2);
      EXPECT_GT(counters().launches, warm.launches + 100);
      EXPECT_EQ(counters().allocations, warm.allocations);
      EXPECT_EQ(counters().synchronizations - warm.synchronizations, 2 * per_read);
    };
    run_on_gpus(GetParam(), body, {.deterministic = deterministic});
  }
}

}  // namespace
}  // namespace fsdp::test
