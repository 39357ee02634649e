#include "fsdp/nn/batch_norm.h"

#include <cmath>

#include "fsdp/nn/wrap.h"
#include "tests/nn/scenario.h"
#include "tests/support/gradients.h"
#include "tests/support/spy.h"

namespace fsdp::test {
namespace {

using namespace nn;
using Floats = std::vector<float>;
using Doubles = std::vector<double>;

constexpr std::array kWeight{0.2F, 0.5F, 0.7F};
constexpr std::array kBias{0.25F, -1.0F, 0.5F};

/// PyTorch's batch norm in fp64, over rows of `channels` values, with what all its calls have left behind.
class ExactNorm {
 public:
  explicit ExactNorm(size_t channels)
      : running_mean(channels), running_var(channels, 1), dweight(channels), dbias(channels), channels_(channels) {}

  Doubles forward(Doubles x) {
    const double rows = rows_of(x);
    Doubles mean(channels_), variance(channels_), y(x.size());
    for (size_t i = 0; i < x.size(); ++i) mean[i % channels_] += x[i] / rows;
    for (size_t i = 0; i < x.size(); ++i) variance[i % channels_] += std::pow(x[i] - mean[i % channels_], 2) / rows;
    for (size_t c = 0; c < channels_ && !x.empty(); ++c) {
      running_mean[c] += 0.1 * (mean[c] - running_mean[c]);
      running_var[c] += 0.1 * (variance[c] * rows / (rows - 1) - running_var[c]);
      variance[c] += 1e-5;
    }
    for (size_t i = 0; i < x.size(); ++i) {
      const size_t c = i % channels_;
      x[i] = (x[i] - mean[c]) / std::sqrt(variance[c]);
      y[i] = x[i] * kWeight.at(c) + kBias.at(c);
    }
    calls_.emplace_back(std::move(x), std::move(variance));
    return y;
  }

  /// Of the last call that has had none.
  Doubles backward(Doubles dy) {
    const auto [normal, variance] = calls_.back();
    calls_.pop_back();
    Doubles sum(channels_), product(channels_);
    for (size_t i = 0; i < dy.size(); ++i) {
      sum[i % channels_] += dy[i];
      product[i % channels_] += dy[i] * normal[i];
    }
    for (size_t i = 0; i < dy.size(); ++i) {
      const size_t c = i % channels_;
      dy[i] = kWeight.at(c) * (dy[i] - (sum[c] + normal[i] * product[c]) / rows_of(dy)) / std::sqrt(variance[c]);
    }
    for (size_t c = 0; c < channels_; ++c) {
      dweight[c] += product[c];
      dbias[c] += sum[c];
    }
    return dy;
  }

  Doubles running_mean, running_var, dweight, dbias;

 private:
  double rows_of(const Doubles& x) const { return static_cast<double>(x.size()) / static_cast<double>(channels_); }

  size_t channels_;
  std::vector<std::pair<Doubles, Doubles>> calls_;
};

struct Repeated : Module {
  Repeated(int64_t channels, int count) : norm(add_module<BatchNorm>("norm", channels)), calls(count) {}

  Variable forward(Variable x) const {
    for (int call = 0; call < calls; ++call) x = norm(x);
    return x;
  }

  Handle<BatchNorm> norm;
  int calls;
};

int64_t batches_tracked(const BatchNorm& norm) {
  const Variable& count = norm.num_batches_tracked;
  return to_host<int64_t>(count.context().device(), value_of(count)).front();
}

/// One forward and backward pass of a layer in fp32.
struct Problem {
  /// A rank's input, whose first dimension follows from its size.
  Shape shape;
  /// By rank.
  std::vector<Floats> inputs;
  int group_size = 0;
  DType dtype = DType::kFloat32;
  int calls = 1;
  bool checkpointed = false;
  /// Of the output and the input's gradient. Everything else is fp32.
  double relative = 1e-4;
  double absolute = 1e-5;
};

std::vector<Floats> normal_inputs(const Shape& shape, const Floats& deviations) {
  std::vector<Floats> inputs;
  for (const float deviation : deviations) {
    for (float& value : inputs.emplace_back(random_floats(shape.numel(), inputs.size()))) value *= deviation;
  }
  return inputs;
}

/// What a rank was given, after rounding, and what it made of it.
struct Outcome {
  Floats x, dy, y, dx, running_mean, running_var;
  State gradients;
};

Outcome solve(const Problem& problem, const Rank& rank) {
  Spy spy(rank.communicator, rank.device().space());
  Job job = open_job({rank.backend, spy});
  JobContext context(job);
  const auto net = make<Repeated>(problem.shape.columns(), problem.calls);
  synchronize_batch_norms(net, context.group(problem.group_size));
  shard_batch_norms(net, context);
  if (problem.checkpointed) checkpoint_activations(net, context);
  fully_shard(net, context, {.precision = {problem.dtype}});
  const Shape channels{problem.shape.columns()};
  job.load_state_dict({{"norm.weight", {channels, std::span(kWeight).first(channels[0])}},
                       {"norm.bias", {channels, std::span(kBias).first(channels[0])}}},
                      StateOf::kModel, Strictness::kLenient);

  const Floats& input = problem.inputs[rank.index()];
  const Shape shape = problem.shape.with(0, std::ssize(input) / problem.shape.with(0, 1).numel());
  const Variable x = Variable::leaf(cast({context, input, shape}, problem.dtype));
  const Variable dy = cast({context, random_floats(shape.numel(), 50 + rank.index()), shape}, problem.dtype);
  Outcome outcome{.x = x.to_vector(), .dy = dy.to_vector()};
  const int exchanges = context.group(problem.group_size).size() > 1 ? problem.calls : 0;
  const auto own_calls = [&] {
    return std::ranges::count_if(
        spy.take(), [](const Spy::Call& call) { return call.label.find("batch norm") != std::string::npos; });
  };

  const Variable y = net(x);
  EXPECT_EQ(y.dtype(), problem.dtype);
  EXPECT_EQ(own_calls(), exchanges);
  outcome.y = y.to_vector();
  const Floats mean_after_forward = Variable(net->norm->running_mean).to_vector();
  backward_from(y, value_of(dy));
  EXPECT_EQ(own_calls(), exchanges);
  EXPECT_EQ(batches_tracked(*net->norm), problem.calls);

  outcome.dx = x.grad().to_vector();
  outcome.running_mean = Variable(net->norm->running_mean).to_vector();
  outcome.running_var = Variable(net->norm->running_var).to_vector();
  EXPECT_TRUE(same_bits(outcome.running_mean, mean_after_forward));
  outcome.gradients = gradients_of(job);
  return outcome;
}

Floats join(std::span<const Outcome> group, Floats Outcome::*member) {
  Floats joined;
  for (const Outcome& each : group) joined.insert(joined.end(), (each.*member).begin(), (each.*member).end());
  return joined;
}

Doubles wide(const Floats& values) { return {values.begin(), values.end()}; }

std::vector<Outcome> solve(const Problem& problem) {
  std::vector<Outcome> outcomes(problem.inputs.size());
  run_ranks(static_cast<int>(outcomes.size()),
            [&](const Rank& rank) { outcomes[rank.index()] = solve(problem, rank); });
  return outcomes;
}

/// Compares each group with plain batch norm on all its samples.
std::vector<Outcome> expect_plain_batch_norm(const Problem& problem) {
  std::vector<Outcome> outcomes = solve(problem);
  const size_t channels = problem.shape.columns();
  const size_t group_size = problem.group_size == 0 ? outcomes.size() : problem.group_size;
  ExactState gradients{{"norm.weight", Doubles(channels)}, {"norm.bias", Doubles(channels)}};
  for (size_t first = 0; first < outcomes.size(); first += group_size) {
    const auto group = std::span(outcomes).subspan(first, group_size);
    ExactNorm exact(channels);
    Doubles y = wide(join(group, &Outcome::x)), dx = wide(join(group, &Outcome::dy));
    for (int call = 0; call < problem.calls; ++call) y = exact.forward(y);
    for (int call = 0; call < problem.calls; ++call) dx = exact.backward(dx);
    EXPECT_TRUE(all_close(join(group, &Outcome::y), y, problem.relative, problem.absolute));
    EXPECT_TRUE(all_close(join(group, &Outcome::dx), dx, problem.relative, problem.absolute));
    for (const Outcome& outcome : group) {
      EXPECT_TRUE(all_close(outcome.running_mean, exact.running_mean, 1e-5, 1e-7));
      EXPECT_TRUE(all_close(outcome.running_var, exact.running_var, 1e-5, 1e-7));
    }
    for (size_t c = 0; c < channels; ++c) {
      gradients["norm.weight"][c] += exact.dweight[c] / static_cast<double>(outcomes.size());
      gradients["norm.bias"][c] += exact.dbias[c] / static_cast<double>(outcomes.size());
    }
  }
  EXPECT_TRUE(states_close(outcomes.front().gradients, gradients, 1e-4, 1e-5));
  return outcomes;
}

TEST(BatchNorm, NormalizesRowsSequencesImagesAndVolumesOnOneRank) {
  for (const Shape& shape : {Shape{4, 3}, Shape{4, 5, 3}, Shape{4, 4, 4, 3}, Shape{4, 4, 4, 4, 3}}) {
    expect_plain_batch_norm({shape, normal_inputs(shape, {1})});
  }
}

TEST(SyncBatchNorm, JoinsRanksWhoseSamplesDifferInScale) {
  const Shape shape{4, 4, 4, 3};
  expect_plain_batch_norm({shape, normal_inputs(shape, {0, 1})});
  expect_plain_batch_norm({shape, normal_inputs(shape, {0, 1, 2})});
}

TEST(SyncBatchNorm, RecomputationNeitherCommunicatesNorMovesTheStatisticsAgain) {
  const Shape shape{4, 4, 4, 4, 3};
  for (const int calls : {1, 2}) {
    expect_plain_batch_norm(
        {.shape = shape, .inputs = normal_inputs(shape, {0, 1, 2}), .calls = calls, .checkpointed = true});
  }
}

TEST(SyncBatchNorm, EachGroupOfConsecutiveRanksHasItsOwnStatistics) {
  const Shape shape{4, 2, 3, 3};
  for (const int group_size : {1, 2, 4}) {
    SCOPED_TRACE(testing::Message() << "groups of " << group_size);
    Problem problem{shape, normal_inputs(shape, {1, 0.5, 2, 1}), group_size};
    expect_plain_batch_norm(problem);
    for (const auto& [dtype, last_place] : {std::pair(DType::kFloat16, 1e-3), std::pair(DType::kBFloat16, 8e-3)}) {
      problem.dtype = dtype;
      problem.relative = last_place;
      expect_plain_batch_norm(problem);
    }
  }
}

TEST(SyncBatchNorm, BatchesMayBeUnequalOrEmpty) {
  for (const Outcome& outcome : expect_plain_batch_norm({{1, 1}, {{1, 2, 3}, {10}, {}}})) {
    EXPECT_FLOAT_EQ(outcome.running_mean[0], 0.1 * 4);
    EXPECT_FLOAT_EQ(outcome.running_var[0], 0.9 + 0.1 * 50 / 3);
  }
  for (const Outcome& outcome : expect_plain_batch_norm({{1, 1}, {{}, {}, {}}})) {
    EXPECT_EQ(outcome.running_mean[0], 0);
    EXPECT_EQ(outcome.running_var[0], 1);
  }
}

TEST(SyncBatchNorm, OneValuePerChannelIsAnErrorOnEveryRank) {
  run_ranks(3, [](const Rank& rank) {
    Job job = open_job(rank);
    JobContext context(job);
    const auto net = make<Repeated>(2, 1);
    synchronize_batch_norms(net, context.group());
    fully_shard(net, context);
    const Variable x = Batch{context}.floats({rank.index() == 1 ? 1 : 0, 2});
    EXPECT_TRUE(fails_with([&] { net(x); }, {"'norm'", "one value per channel", "3 ranks", "larger batches"}));
    EXPECT_EQ(Variable(net->norm->running_var).to_vector(), Floats({1, 1}));
  });
}

TEST(SyncBatchNorm, CountsAndSquaresMayBeTooLargeForFp16) {
  Problem problem{.shape = {2, 256, 256, 1}, .dtype = DType::kFloat16};
  Floats input(problem.shape.numel(), 300);
  for (size_t i = 0; i < input.size(); i += 2) input[i] = -300;
  problem.inputs = {input, input};
  for (const Outcome& outcome : solve(problem)) {
    Doubles expected;
    for (const float x : input) expected.push_back(kBias[0] + kWeight[0] * x / 300);
    EXPECT_TRUE(all_close(outcome.y, expected, 1e-3, 0));
    EXPECT_NEAR(outcome.running_mean[0], 0, 1e-5);
    EXPECT_NEAR(outcome.running_var[0], 0.9 + 0.1 * 90'000 * 262'144 / 262'143, 2e-3);  // The count shows, by 0.03.
  }
}

TEST(SyncBatchNorm, VarianceSurvivesALargeMeanAndAConstantChannelGivesTheBias) {
  for (const auto& [dtype, mean] : {std::pair(DType::kFloat32, 1e4F), std::pair(DType::kBFloat16, 5.0F)}) {
    Problem problem{.shape = {333, 2}, .inputs = normal_inputs({333, 2}, {0.1, 0.1, 0.1}), .dtype = dtype};
    for (Floats& input : problem.inputs) {
      for (size_t i = 0; i < input.size(); ++i) input[i] = i % 2 == 0 ? mean + input[i] : mean + 0.3F;
    }
    const std::vector<Outcome> outcomes = solve(problem);
    ExactNorm exact(2);
    exact.forward(wide(join(outcomes, &Outcome::x)));
    for (const Outcome& outcome : outcomes) {
      EXPECT_NEAR((outcome.running_var[0] - 0.9) / (exact.running_var[0] - 0.9), 1, 0.01);
      for (size_t i = 1; i < outcome.y.size(); i += 2) ASSERT_EQ(outcome.y[i], kBias[1]);
    }
  }
}

void expect_to_keep_only_the_output(const Shape& shape) {
  run_ranks(2, [&](const Rank& rank) {
    Job job = open_job(rank);
    JobContext context(job);
    const auto norm = make<BatchNorm>(shape.columns());
    norm->synchronize(context.group());
    fully_shard(norm, context);
    const Variable x = Variable::leaf(Batch{context, rank.index()}.floats(shape));
    const int64_t before = rank.device().total_stats().live_bytes;
    const Variable y = norm(x);
    EXPECT_LT(100 * (rank.device().total_stats().live_bytes - before), 101 * value_of(y).bytes());
  });
}

TEST(SyncBatchNorm, ForwardKeepsLittleBesideItsOutput) { expect_to_keep_only_the_output({50, 7, 7, 64}); }
TEST(SlowSyncBatchNorm, ForwardKeepsLittleBesideItsOutput) { expect_to_keep_only_the_output({50, 7, 7, 2048}); }

TEST(SyncBatchNorm, AModelConvertsToItForTrainingAndBack) {
  run_ranks(2, [](const Rank& rank) {
    Job job = open_job(rank);
    JobContext context(job);
    const auto norm = make<BatchNorm>(1);
    std::ranges::for_each(norm->parameters(), &Parameter::freeze);
    const auto head = dense(1, 10);
    const auto net = chain(norm, head);
    fully_shard(norm, context);
    fully_shard(head, context);
    fully_shard(net, context);
    job.add_optimizer(Sgd{.lr = 0.02});
    const auto dealt = [&](double first, double unit = 1) {
      Doubles values(4);
      for (int i = 0; i < 4; ++i) values[i] = (first + 2 * i + rank.index()) * unit;
      return values;
    };
    const auto batch = [&](int step) {
      const Doubles values = dealt(8 * step);
      return Variable(context, Floats(values.begin(), values.end()), {4, 1});
    };

    synchronize_batch_norms(net, context.group());
    for (int step = 0; step < 3; ++step) {
      const Variable y = norm(batch(step));
      EXPECT_TRUE(all_close(y.to_vector(), dealt(-3.5, 1 / std::sqrt(5.25001)), 1e-5, 1e-8));
      sum(head(y)).backward();
      job.step();
      job.zero_grad();
    }
    EXPECT_FLOAT_EQ(Variable(norm->running_mean).to_vector()[0], 3.2685);
    EXPECT_FLOAT_EQ(Variable(norm->running_var).to_vector()[0], 2.355);
    net->eval();
    EXPECT_TRUE(all_close(norm(batch(0)).to_vector(), dealt(-3.2685, 1 / std::sqrt(2.35501)), 1e-5, 1e-6));

    synchronize_batch_norms(net, {});
    net->train();
    EXPECT_TRUE(all_close(norm(batch(0)).to_vector(), dealt(-3 - rank.index(), 1 / std::sqrt(5.00001)), 1e-5, 1e-8));
  });
}

TEST(SyncBatchNorm, DropoutAfterItIsRecomputedWithTheSameMask) {
  run_ranks(2, [](const Rank& rank) {
    std::vector<Floats> gradients;
    for (const bool checkpointed : {false, true}) {
      Job job = open_job(rank);
      JobContext context(job);
      const auto norm = make<BatchNorm>(1);
      const auto net = chain(norm, make<Dropout>(0.5F), make<Gelu>());
      norm->synchronize(context.group());
      if (checkpointed) checkpoint_activations(net, context);
      fully_shard(net, context);
      const Floats values = rank.index() == 0 ? Floats{0, 1, 2, -1} : Floats{3, 0.5, 1, 1.5};
      const Variable x = Variable::leaf({context, values, {4, 1}});
      const Variable loss = sum(net(x));
      EXPECT_FLOAT_EQ(Variable(norm->running_mean).to_vector()[0], 0.1);
      loss.backward();
      EXPECT_FLOAT_EQ(Variable(norm->running_mean).to_vector()[0], 0.1);
      gradients.push_back(x.grad().to_vector());
    }
    EXPECT_NE(gradients[0], Floats(4));
    EXPECT_TRUE(same_bits(gradients[1], gradients[0]));
  });
}

TEST(SyncBatchNorm, IsNamedOnAllRanksWhenOneSkipsItOrEvaluates) {
  for (const bool skips : {true, false}) {
    const auto train = [skips](const Rank& rank) {
      Job job = open_job(rank);
      JobContext context(job);
      const auto middle = make<Repeated>(3, skips && rank.index() == 1 ? 0 : 1);
      const auto net = chain(dense(3, 3), middle);
      synchronize_batch_norms(net, context.group());
      fully_shard(net, context);
      net->train(skips || rank.index() != 1);
      job.add_optimizer(Sgd{.lr = 0.1});
      sum(net(Batch{context, rank.index()}.floats({4, 3}))).backward();
      job.step();
      weights_of(job);
    };
    expect_in_each(failures(2, train), {"diverged", "rank 1", "batch norm 1.norm at step 1"});
  }
}

TEST(FrozenBatchNorm, IsAConstantAffineMapWithoutEpsilon) {
  run_ranks(1, [](const Rank& rank) {
    Job job = open_job(rank);
    JobContext context(job);
    const auto norm = make<FrozenBatchNorm>(1);
    fully_shard(norm, context);
    const StateDict state = job.full_state_dict();
    const std::map<std::string, float> values{{"weight", 3}, {"bias", 7}, {"running_mean", 1}, {"running_var", 1e-4}};
    for (const auto& [name, entry] : state) entry.values()[0] = values.at(name);
    job.load_state_dict(state);

    const Variable x = Variable::leaf({context, Floats{1, 2}, {2, 1}});
    const Variable y = norm(x);
    EXPECT_TRUE(all_close(y.to_vector(), Doubles{7, 307}, 1e-6, 0));
    sum(y).backward();
    EXPECT_TRUE(all_close(x.grad().to_vector(), Doubles{300, 300}, 1e-6, 0));
    EXPECT_EQ(Variable(norm->running_mean).to_vector(), Floats{1});
    EXPECT_TRUE(fails_with([&] { norm(Batch{context}.floats({1, 2})); }, {"1 channels, which come last", "[1, 2]"}));
  });
}

}  // namespace
}  // namespace fsdp::test
