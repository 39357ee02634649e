#include "trainer/loop.h"

#include <cmath>

#include "data/text_datasets.h"
#include "fsdp/models/gpt2.h"
#include "sharding/state_dict.h"
#include "tests/models/gpt2_reference.h"
#include "tests/support/jobs.h"
#include "trainer/tools/random_regression.h"

namespace fsdp::trainer {
namespace {

using test::Rank;

constexpr int64_t kLength = 5;
constexpr int64_t kSamples = 11;
const EngineOptions kEngine{.seed = 3, .gradients = EngineOptions::Combine::kSum};
constexpr models::Gpt2Options kModel{
    .layers = 2, .heads = 2, .width = 14, .context = 7, .vocabulary = 23, .init_deviation = 0.3F};

std::vector<int32_t> data() { return test::random_ids(kSamples * kLength + 3, kModel.vocabulary, 1); }

template <class M, class Objective>
Task task_of(const nn::Handle<M>& model, const Objective& objective, const std::shared_ptr<const Dataset>& samples) {
  return {.objective = detail::bind_objective(model, objective), .training = samples};
}

Evaluation evaluate(nn::JobContext& context, const Task& task, int64_t micro_batch) {
  return trainer::evaluate(context, task.objective, *task.training, micro_batch);
}

Task make_task(nn::JobContext& context, const models::Gpt2Options& options, Precision precision = {}) {
  const auto model = nn::make<models::Gpt2>(options);
  model->shard(context, {precision});
  return task_of(model, CrossEntropy(),
                 std::make_shared<data::StreamDataset>(data::TokenStream(data(), "data"), kLength, options.vocabulary));
}

/// The mean over `count` samples from `first` on, wrapping at the end.
double reference_loss(Engine& engine, int64_t first, int64_t count) {
  const test::ExactState weights = test::widen(test::full_state(engine));
  const std::vector<int32_t> tokens = data();
  double total = 0;
  for (int64_t sample = first; sample < first + count; ++sample) {
    total +=
        test::gpt2_reference_loss(kModel, weights, std::span(tokens).subspan(sample % kSamples * kLength, kLength + 1));
  }
  return total / static_cast<double>(count * kLength);
}

class TrainingLoopOnRanks : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(, TrainingLoopOnRanks, testing::Values(1, 2, 3, 4, 5));

TEST_P(TrainingLoopOnRanks, LossesAreMeansOverExactlyTheRightSamples) {
  test::run_ranks(GetParam(), [](const Rank& rank) {
    Job job = test::open_engine_job(rank, kEngine);
    nn::JobContext context(job);
    const Task task = make_task(context, kModel);
    TrainingLoop loop(context, task,
                      {.steps = 3, .global_batch = 7, .micro_batch = 2, .rule = AdamW{}, .shuffle = false});
    for (int64_t step = 1; step <= 3; ++step) {
      const double expected = reference_loss(nn::engine_of(context), (step - 1) * 7, 7);
      EXPECT_NEAR(loop.step(step).loss, expected, 1e-6 * expected);
    }
    const double expected = reference_loss(nn::engine_of(context), 0, kSamples);
    EXPECT_NEAR(evaluate(context, task, 3).loss, expected, 1e-6 * expected);
  });
}

TEST_P(TrainingLoopOnRanks, GivesTheBitsOfOneRankWithDropoutShufflingAndClipping) {
  const auto train = [](int ranks, Precision precision) {
    models::Gpt2Options options = kModel;
    options.embedding_dropout = options.attention_dropout = options.residual_dropout = 0.2F;
    std::pair<test::State, std::vector<double>> result;
    test::run_ranks(ranks, [&](const Rank& rank) {
      Job job = test::open_engine_job(rank, kEngine);
      nn::JobContext context(job);
      const Task task = make_task(context, options, precision);
      TrainingLoop loop(context, task,
                        {.steps = 3, .global_batch = 7, .micro_batch = 2, .rule = AdamW{}, .clip = 0.5F});
      std::vector<double> numbers;
      for (int64_t step = 1; step <= 3; ++step) {
        const StepMetrics metrics = loop.step(step);
        numbers.insert(numbers.end(), {metrics.loss, metrics.grad_norm, evaluate(context, task, 2).loss});
      }
      test::State state = test::full_state(nn::engine_of(context));
      if (rank.index() == ranks - 1) result = {std::move(state), numbers};
    });
    return result;
  };
  for (const Precision precision : {Precision{}, Precision{DType::kBFloat16, DType::kBFloat16}}) {
    const auto alone = train(1, precision);
    const auto together = train(GetParam(), precision);
    EXPECT_TRUE(test::states_identical(together.first, alone.first));
    EXPECT_EQ(together.second, alone.second);
  }
}

TEST(HostSharedShards, GiveTheBitsOfGatheredOnesAndTakeNoMemoryToGather) {
  const auto train = [](int ranks, const EngineOptions& options, Precision precision, bool background) {
    test::State result;
    const auto run_rank = [&](const Rank& rank) {
      Job job = test::open_engine_job(rank, options);
      nn::JobContext context(job);
      const Task task = make_task(context, kModel, precision);
      TrainingLoop loop(context, task, {.steps = 4, .global_batch = 7, .micro_batch = 2, .rule = AdamW{}});
      for (int64_t step = 1; step <= 2; ++step) loop.step(step);
      EXPECT_EQ(rank.device().pool(Use::kGathered).stats().reserved_bytes == 0, options.shared_shards);
      // Each way to change shards follows a pass that reads them.
      evaluate(context, task, 2);
      {
        const nn::FullParams full = nn::summon_full_params(task.model());
        full["transformer.ln_f.bias"].assign(0.25);
      }
      loop.step(3);
      const StateDict saved = full_state_dict(nn::engine_of(context));
      evaluate(context, task, 2);
      load_state_dict(nn::engine_of(context), saved);
      loop.step(4);
      test::State state = test::full_state(nn::engine_of(context));
      if (rank.index() == ranks - 1) result = std::move(state);
    };
    test::run_ranks(ranks, run_rank, background);
    return result;
  };
  for (const auto& [ranks, shard_size] : {std::pair(2, 0), std::pair(3, 0), std::pair(4, 2)}) {
    for (const Precision precision : {Precision{}, Precision{DType::kBFloat16}}) {
      EngineOptions options = kEngine;
      options.shard_size = shard_size;
      const test::State gathered = train(ranks, options, precision, false);
      options.shared_shards = true;
      EXPECT_TRUE(test::states_identical(train(ranks, options, precision, ranks == 3), gathered)) << ranks;
    }
  }
}

TEST_P(TrainingLoopOnRanks, RecordsOfUnevenLengthsGiveTheRightLossAndTheBitsOfOneRank) {
  models::Gpt2Options options = kModel;
  options.context = 40;
  options.residual_dropout = options.attention_dropout = 0.2F;
  // Tokens in the prompt, and in all. One is cut, one has no target, and micro-batches are padded to 32 or to 40.
  const std::vector<std::pair<int, int>> sizes{{1, 2}, {3, 9}, {5, 50}, {4, 4}, {30, 33}, {2, 7}, {1, 34}};
  const auto ids = [&](int size) { return test::random_ids(size, kModel.vocabulary, size); };
  std::string bytes;
  for (const auto& [prompt, size] : sizes) {
    const std::vector<int32_t> tokens = ids(size);
    data::Sample sample;
    sample.add_context(std::span(tokens).first(prompt));
    sample.add_targets(std::span(tokens).subspan(prompt));
    data::Records::append(bytes, sample);
  }

  const auto train = [&](int ranks) {
    test::State result;
    test::run_ranks(ranks, [&](const Rank& rank) {
      Job job = test::open_engine_job(rank, kEngine);
      nn::JobContext context(job);
      const auto model = nn::make<models::Gpt2>(options);
      model->shard(context, {});
      const data::Records records(data::SharedBytes::adopt(bytes), "records");
      const Task task = task_of(model, CrossEntropy(),
                                std::make_shared<data::RecordDataset>(records, options.context, options.vocabulary));
      TrainingLoop loop(context, task, {.steps = 3, .global_batch = 5, .micro_batch = 2, .rule = AdamW{}});
      for (int64_t step = 1; step <= 3; ++step) loop.step(step);
      const double loss = evaluate(context, task, 2).loss;
      const test::State state = test::full_state(nn::engine_of(context));
      if (rank.index() != ranks - 1) return;

      result = state;
      double total = 0;
      for (const auto& [prompt, size] : sizes) {
        const std::vector<int32_t> tokens = ids(size);
        total += test::gpt2_reference_loss(options, test::widen(state), std::span(tokens).first(std::min(size, 41)));
        total -= test::gpt2_reference_loss(options, test::widen(state), std::span(tokens).first(prompt));
      }
      EXPECT_NEAR(loss, total / (1 + 6 + 36 + 0 + 3 + 5 + 33), 1e-6 * loss);
    });
    return result;
  };
  EXPECT_TRUE(test::states_identical(train(GetParam()), train(1)));
}

/// Each sample has its own list of targets, for a model that is one number.
class UnevenLists final : public Dataset {
 public:
  explicit UnevenLists(std::vector<std::vector<float>> lists) : lists_(std::move(lists)) {}

  int64_t size() const override { return std::ssize(lists_); }
  int64_t count_targets(int64_t sample) const override { return std::ssize(lists_[sample]); }
  Batch load(nn::Context& context, const Samples& samples) const override {
    std::vector<float> wanted;
    for (const int64_t sample : samples.indices)
      wanted.insert(wanted.end(), lists_[sample].begin(), lists_[sample].end());
    return {{context, std::vector<int32_t>(wanted.size()), {std::ssize(wanted)}},
            {context, wanted, {std::ssize(wanted), 1}}};
  }

 private:
  std::vector<std::vector<float>> lists_;
};

TEST_P(TrainingLoopOnRanks, EveryTargetWeighsTheSameAndAStepWithoutAnyChangesNothing) {
  test::run_ranks(GetParam(), [](const Rank& rank) {
    Job job = test::open_engine_job(rank, kEngine);
    nn::JobContext context(job);
    const float root = std::sqrt(10.0F);
    const auto number = nn::make<nn::Embedding>(1, 1, Init::constant(0));
    nn::fully_shard(number, context);
    const std::vector<std::vector<float>> lists{{root}, std::vector<float>(9), {}, {}, {}, {}};
    const Task task = task_of(number, SquaredError(), std::make_shared<UnevenLists>(lists));
    TrainingLoop loop(context, task,
                      {.steps = 2,
                       .global_batch = 3,
                       .rule = Sgd{.momentum = 0.9, .weight_decay = 0.1},
                       .schedule = {.lr = 1},
                       .shuffle = false});
    EXPECT_NEAR(evaluate(context, task, 1).loss, 1, 1e-6);
    EXPECT_NEAR(loop.step(1).loss, 1, 1e-6);  // A mean of means would be 5, or NaN.
    const test::State trained = test::full_state(nn::engine_of(context));
    EXPECT_NEAR(trained.at("weight").front(), 2 * root / 10, 1e-6);

    const StepMetrics idle = loop.step(2);
    EXPECT_EQ(idle.loss, 0);
    EXPECT_EQ(idle.grad_norm, 0);
    EXPECT_TRUE(test::states_identical(test::full_state(nn::engine_of(context)), trained));
  });
}

TEST(TrainingLoop, TheMlpFitsItsData) {
  test::run_ranks(2, [](const Rank& rank) {
    constexpr models::MlpOptions kShape{.layers = 2, .width = 17, .outputs = 3};
    Job job = test::open_engine_job(rank, kEngine);
    nn::JobContext context(job);
    const auto model = nn::make<models::Mlp>(kShape);
    model->shard(context, {});
    const Task task = task_of(model, SquaredError(), std::make_shared<RandomRegression>(kShape, DType::kFloat32, 8, 1));
    TrainingLoop loop(context, task,
                      {.steps = 60, .global_batch = 8, .micro_batch = 4, .rule = AdamW{}, .schedule = {.lr = 0.02}});
    const double before = evaluate(context, task, 4).loss;
    for (int64_t step = 1; step <= 60; ++step) loop.step(step);
    EXPECT_LT(evaluate(context, task, 4).loss, before / 100);
  });
}

TEST(TrainingLoop, StopsAtTheFirstStepThatDiverges) {
  const auto body = [](const Rank& rank) {
    Job job = test::open_engine_job(rank, kEngine);
    nn::JobContext context(job);
    const Task task = make_task(context, kModel);
    TrainingLoop loop(context, task, {.steps = 9, .global_batch = 3, .rule = Sgd{}, .schedule = {.lr = 1e30}});
    for (int64_t step = 1; step <= 9; ++step) loop.step(step);
  };
  EXPECT_TRUE(test::fails_with([&] { test::run_ranks(2, body); }, {"step 2", "NaN", "--lr"}));
}

TEST(HostSchedule, WarmsUpThenFollowsHalfACosine) {
  const LrSchedule cosine{.lr = 1, .min_lr = 0.2, .warmup_steps = 4};
  EXPECT_DOUBLE_EQ(cosine.rate(1, 10), 0.25);
  EXPECT_DOUBLE_EQ(cosine.rate(4, 10), 1);
  EXPECT_DOUBLE_EQ(cosine.rate(5, 10), 1);
  EXPECT_DOUBLE_EQ(cosine.rate(8, 10), 0.6);
  EXPECT_DOUBLE_EQ(cosine.rate(9, 10), 0.4);
  EXPECT_DOUBLE_EQ(LrSchedule{.lr = 3}.rate(1, 1), 3);
  EXPECT_DOUBLE_EQ((LrSchedule{.kind = Schedule::kConstant, .lr = 3}.rate(7, 9)), 3);
}

}  // namespace
}  // namespace fsdp::trainer
