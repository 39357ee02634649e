// A mixture of experts against its definition in fp64, and on ranks that route differently.
#include "fsdp/nn/experts.h"

#include <cmath>
#include <numeric>

#include "fsdp/nn/math.h"
#include "tests/nn/scenario.h"

namespace fsdp::test {
namespace {

using namespace nn;

/// One token at a time, as transformers' Qwen3MoeSparseMoeBlock and load_balancing_loss_func define them.
struct ExpertsOracle {
  using Doubles = std::vector<double>;
  static constexpr double kBalancing = 0.7;

  struct Result {
    Doubles y, routing;
    double loss = 0;  // It is the sum of y times dy, and kBalancing times the balancing loss.
  };

  static Doubles apply(const double* matrix, int64_t rows, const Doubles& x) {
    Doubles y(rows);
    for (int64_t i = 0; i < rows; ++i) y[i] = std::inner_product(x.begin(), x.end(), matrix + i * x.size(), 0.0);
    return y;
  }

  Doubles expert(int64_t e, const Doubles& x) const {
    const int64_t inner = options.hidden_width;
    Doubles h = apply(&inputs.at("experts.gate_up_proj")[e * 2 * inner * options.width], 2 * inner, x);
    for (int64_t i = 0; i < inner; ++i) {
      h[i] = h[inner + i] * (options.gate == Gate::kSilu ? h[i] : 1) / (1 + std::exp(-h[i]));
    }
    h.resize(inner);
    return apply(&inputs.at("experts.down_proj")[e * options.width * inner], options.width, h);
  }

  Result forward() const {
    const int64_t width = options.width, experts = options.experts, tokens = std::ssize(dy) / width;
    Result r{Doubles(dy.size()), Doubles(2 * experts)};
    for (int64_t token = 0; token < tokens; ++token) {
      const Doubles x(inputs.at("x").begin() + token * width, inputs.at("x").begin() + (token + 1) * width);
      Doubles p = apply(inputs.at("gate.weight").data(), experts, x);
      for (double& each : p) each = std::exp(each);
      const double all = std::reduce(p.begin(), p.end());
      for (int64_t e = 0; e < experts; ++e) r.routing[experts + e] += p[e] / all;
      std::vector<int64_t> chosen(experts);
      std::iota(chosen.begin(), chosen.end(), 0);
      std::ranges::stable_sort(chosen, std::greater(), [&](int64_t e) { return p[e]; });
      chosen.resize(options.per_token);
      double of_chosen = 0;
      for (const int64_t e : chosen) of_chosen += p[e];
      for (const int64_t e : chosen) {
        ++r.routing[e];
        const Doubles y = expert(e, x);
        for (int64_t i = 0; i < width; ++i)
          r.y[token * width + i] += y[i] * p[e] / (options.normalize ? of_chosen : all);
      }
    }
    r.loss = std::inner_product(r.y.begin(), r.y.end(), dy.begin(), 0.0);
    for (int64_t e = 0; e < experts && tokens > 0; ++e) {
      r.loss += kBalancing * r.routing[e] * r.routing[experts + e] * static_cast<double>(experts) / std::pow(tokens, 2);
    }
    return r;
  }

  /// Returns the gradients of all inputs, by central differences.
  ExactState gradients() {
    constexpr double kStep = 1e-6;
    ExactState found;
    for (auto& [name, values] : inputs) {
      Doubles& gradient = found[name];
      for (double& value : values) {
        const double centre = std::exchange(value, value + kStep);
        const double above = forward().loss;
        value = centre - kStep;
        gradient.push_back((above - forward().loss) / (2 * kStep));
        value = centre;
      }
    }
    return found;
  }

  ExpertOptions options;
  ExactState inputs;  // These are the parameters and "x".
  std::vector<float> dy;
};

struct ExpertsTrial {
  int64_t tokens = 11;
  ExpertOptions options{.width = 6, .hidden_width = 5, .experts = 7, .per_token = 3};
  bool tokens_alike = false;
  DType parameters = kFp32;
  std::optional<DType> autocast{};
  bool checkpointed = false;
  bool frozen = false;  // It applies to the experts, and not to the router.
};

/// Returns multiples of 1/8 up to 1. They and the logits that they give are exact in every dtype, so all route alike.
std::vector<float> eighths(int64_t count, uint64_t seed) {
  std::vector<float> values;
  for (const int32_t id : random_ids(count, 11, seed)) values.push_back(static_cast<float>(id - 5) / 8);
  return values;
}

/// Returns tokens for which the last expert chosen and the first one left out do not tie, since a tie has no gradient.
std::vector<float> untied_tokens(const ExpertsTrial& trial, const std::vector<double>& router) {
  const ExpertOptions& options = trial.options;
  std::vector<float> x;
  for (uint64_t seed = 100; std::ssize(x) < trial.tokens * options.width; ++seed) {
    const std::vector<float> token = eighths(options.width, seed);
    std::vector<double> logits = ExpertsOracle::apply(router.data(), options.experts, {token.begin(), token.end()});
    std::ranges::sort(logits, std::greater());
    if (options.per_token < options.experts && logits[options.per_token - 1] == logits[options.per_token]) continue;
    for (int64_t i = 0; i < (trial.tokens_alike ? trial.tokens : 1); ++i) x.insert(x.end(), token.begin(), token.end());
  }
  return x;
}

void check_experts(const ExpertsTrial& trial) {
  run_jobs(1, [&](Job& job) {
    JobContext context(job);
    const auto layer = make<MixtureOfExperts>(trial.options);
    if (trial.frozen) layer->gate_up.freeze(), layer->down.freeze();
    if (trial.checkpointed) checkpoint_activations(layer, context);
    fully_shard(layer, context, {.precision = {trial.parameters}});
    const StateDict weights = job.full_state_dict();
    for (const auto& [name, entry] : weights)
      std::ranges::copy(eighths(entry.numel(), name.size()), entry.values().begin());
    job.load_state_dict(weights);

    const Shape shape{1, trial.tokens, trial.options.width};
    ExpertsOracle oracle{trial.options, widen(as_floats(weights)), eighths(shape.numel(), 1)};
    const std::vector<float> tokens = untied_tokens(trial, oracle.inputs.at("gate.weight"));
    oracle.inputs["x"].assign(tokens.begin(), tokens.end());
    const Variable x = Variable::leaf({context, tokens, shape});
    const Autocast autocast(context, trial.autocast);
    const auto [y, routing] = layer(x);
    const Variable loss = sum(y * Variable(context, oracle.dy, shape)) +
                          ExpertsOracle::kBalancing * balancing_loss({routing}, trial.tokens);
    loss.backward();

    // Values are of the order of 1, and a few roundings lie between them and a result.
    const DType dtype = trial.autocast.value_or(trial.parameters);
    const double tolerance = dtype == kFp32 ? 2e-6 : dtype == kBf16 ? 0x1p-7 : 0x1p-10;
    const ExpertsOracle::Result expected = oracle.forward();
    EXPECT_EQ(y.shape(), shape);
    EXPECT_EQ(y.dtype(), dtype);
    EXPECT_EQ(routing.shape(), (Shape{2, trial.options.experts}));
    EXPECT_TRUE(all_close(y.to_vector(), expected.y, tolerance, tolerance / 4));
    EXPECT_TRUE(all_close(routing.to_vector(), expected.routing, 2e-6, 0));
    EXPECT_NEAR(loss.item(), expected.loss, 2 * tolerance);
    State gradients = gradients_of(job);
    gradients["x"] = x.grad().to_vector();
    ExactState exact = oracle.gradients();
    if (trial.frozen) std::erase_if(exact, [](const auto& each) { return each.first.starts_with("experts"); });
    EXPECT_TRUE(states_close(gradients, exact, tolerance, tolerance / 2));
  });
}

TEST(Experts, GiveTheValuesAndGradientsOfTheirDefinition) {
  check_experts({});
  check_experts({.options = {9, 3, 5, 2, true, Gate::kSigmoid}});
  check_experts({.options = {4, 8, 3, 3, true}});
  check_experts({.options = {3, 1, 1, 1}});
}

TEST(Experts, TakeOneTokenNoTokensAndAllTokensOnOneExpert) {
  check_experts({.tokens = 1});
  check_experts({.tokens = 0, .options = {6, 5, 7, 3, true}});
  check_experts({.options = {6, 5, 4, 1}, .tokens_alike = true});
}

TEST(Experts, RunInHalfPrecisionAndUnderAutocast) {
  for (const DType dtype : {kBf16, kFp16}) {
    for (const int64_t tokens : {0, 1, 11}) {
      SCOPED_TRACE(testing::Message() << tokens << " tokens in " << to_string(dtype));
      check_experts({.tokens = tokens, .parameters = dtype});
      check_experts({.tokens = tokens, .autocast = dtype});
    }
  }
}

TEST(Experts, CanBeRecomputedAndFrozen) {
  check_experts({.checkpointed = true});
  check_experts({.frozen = true});
  check_experts({.tokens = 0, .checkpointed = true});
  check_experts({.options = {6, 5, 7, 3, true}, .autocast = kBf16, .checkpointed = true, .frozen = true});
}

class Routing : public testing::Test {
 protected:
  Variable floats(const std::vector<float>& values, const Shape& shape) { return {context_, values, shape}; }

 private:
  std::unique_ptr<Backend> backend_ = open_backend();
  Context context_{*backend_};
};

TEST_F(Routing, ScoresThatAreNaNChooseRealExpertsAndSpoilOnlyTheirOwnToken) {
  const Variable logits = floats({0, 1, 1, NAN, NAN, NAN, INFINITY, 0, NAN}, {3, 3});
  const Routes routes(softmax(logits, -1), 2);
  EXPECT_EQ(routes.experts().to_int_vector(), (std::vector{1, 2, 0, 1, 0, 1}));
  EXPECT_EQ(routes.positions().to_int_vector(), (std::vector{2, 5, 0, 3, 1, 4}));
  EXPECT_EQ(routes.offsets().to_int_vector(), (std::vector{0, 2, 5, 6}));
  const Variable rows =
      grouped_linear(dispatch(floats({2, 1, 1}, {3, 1}), routes), floats({1, 3, 5}, {3, 1, 1}), routes);
  const std::vector<float> y = combine(rows, routes.scores(), routes).to_vector();
  EXPECT_NEAR(y[0], 2 * (3 + 5) * std::exp(1) / (1 + 2 * std::exp(1)), 1e-5);
  EXPECT_TRUE(std::isnan(y[1]) && std::isnan(y[2]));
}

TEST_F(Routing, OneTokenUnderAutocastMakesNoCopyOfAllTheExperts) {
  const Routes routes(floats({1, 3, 2, 0}, {1, 4}), 2);
  const Variable weights = full(routes.scores().context(), {4, 64, 64}, 0.5);
  const Variable x = full(weights.context(), {1, 64}, 1);
  Pool& pool = x.context().device().pool(Use::kActivations);
  pool.reset_peak();
  const int64_t before = pool.stats().peak_live_bytes;
  const Autocast autocast(x.context(), kBf16);
  const Variable y = grouped_linear(dispatch(x, routes), weights, routes);
  EXPECT_LT(pool.stats().peak_live_bytes - before, value_of(weights).bytes() / 8);
  EXPECT_EQ(y.dtype(), kBf16);
  EXPECT_EQ(y.to_vector(), std::vector<float>(2 * 64, 32));
}

TEST_F(Routing, TheBalancingLossPoolsLayersAndTheMeasuresOfLoadAverageThem) {
  // Each of three tokens chose two of four experts.
  const Variable first = Variable::leaf(floats({3, 3, 0, 0, 1.5, 1, 0.25, 0.25}, {2, 4}));
  const std::vector routings{first, floats({1, 2, 2, 1, 0.5, 1, 1, 0.5}, {2, 4})};
  const Variable loss = balancing_loss(routings, 3);
  EXPECT_NEAR(loss.item(), 4 * (4 * 2 + 5 * 2 + 2 * 1.25 + 1 * 0.75) / 36, 1e-6);
  loss.backward(9);
  EXPECT_TRUE(all_close(first.grad().to_vector(), std::vector<double>{0, 0, 0, 0, 4, 5, 2, 1}, 1e-6, 0));
  EXPECT_NEAR(busiest_load(routings).item(), (3 / 1.5 + 2 / 1.5) / 2, 1e-6);
  EXPECT_EQ(idle_share(routings).item(), 0.25);

  const std::vector empty{zeros_like(first)};
  EXPECT_EQ(balancing_loss(empty, 0).item(), 0);
  EXPECT_EQ(busiest_load(empty).item(), 0);
  EXPECT_EQ(idle_share(empty).item(), 1);
}

TEST_F(Routing, WhatDoesNotFitIsRefusedByName) {
  const Variable scores = floats({1, 2, 3, 4}, {2, 2}), rows = floats({1, 2}, {2, 1});
  const Routes routes(scores, 1);
  EXPECT_TRUE(fails_with([&] { Routes(scores, 3); }, {"cannot choose 3", "[2, 2]"}));
  EXPECT_TRUE(fails_with([&] { dispatch(floats({1}, {1, 1}), routes); }, {"dispatch", "[1, 1]", "[2, 1]"}));
  EXPECT_TRUE(fails_with([&] { grouped_linear(rows, scores, routes); }, {"[2, outputs, 1]", "[2, 2]"}));
  EXPECT_TRUE(fails_with([&] { combine(floats({1}, {1, 1}), rows, routes); }, {"each of the 2 choices"}));
  EXPECT_TRUE(fails_with([&] { combine(rows, scores, routes); }, {"a weight for each choice"}));
  EXPECT_TRUE(fails_with([&] { balancing_loss({}, 1); }, {"at least one layer"}));
  EXPECT_TRUE(fails_with([&] { idle_share({scores, rows}); }, {"idle_share", "[2, 1]"}));
  EXPECT_TRUE(fails_with([] { MixtureOfExperts({4, 4, 2, 3}); }, {"3 of 2 experts"}));
  EXPECT_TRUE(fails_with([] { MixtureOfExperts({4, 0, 2, 1}); }, {"widths"}));
}

struct TwoExpertLayers : Module {
  Variable forward(Variable x) const {
    std::vector<Variable> routings;
    for (const auto& layer : layers) {
      const auto [y, routing] = layer(x);
      x = x + y;
      routings.push_back(routing);
    }
    return sum(square(x)) + balancing_loss(routings, x.shape()[0]);
  }

  void shard(JobContext& context, bool checkpointed) {
    for (const auto& layer : layers) {
      if (checkpointed) checkpoint_activations(layer, context);
      fully_shard(layer, context);
    }
    fully_shard(*this, context);
  }

  std::vector<Handle<MixtureOfExperts>> layers =
      add_modules<MixtureOfExperts>("layers", 2, ExpertOptions{10, 7, 5, 2, true, Gate::kSilu, Init::normal(0.3F)});
};

TEST(Experts, TrainToTheSameBitsOnRanksThatRouteDifferentlyOrHaveNoData) {
  const auto train = [](int ranks, bool checkpointed) {
    State weights;
    const auto body = [&](Job& job) {
      JobContext context(job);
      const auto net = make<TwoExpertLayers>();
      net->shard(context, checkpointed);
      job.add_optimizer(AdamW{.lr = 0.01});
      // Each step lists its micro-batches' tokens. One token leaves most experts idle, and ranks run out of data.
      for (const std::vector<int64_t>& step : {std::vector<int64_t>{9, 1}, {1, 4, 13, 2}, {5}}) {
        for (int64_t first = 0; first < std::ssize(step); first += ranks) {
          const int index = static_cast<int>(first) + job.rank();
          const Batch batch{context, 0, static_cast<int>(step.size()), index};
          net(batch.floats({index < std::ssize(step) ? step[index] : 0, 10})).backward();
        }
        EXPECT_GT(job.step(), 0);
      }
      if (State mine = weights_of(job); job.rank() == 0) weights = std::move(mine);
    };
    run_jobs(ranks, body, {.sum_gradients = 1});
    return weights;
  };
  const State alone = train(1, false);
  EXPECT_EQ(alone.size(), 6);
  EXPECT_TRUE(states_identical(train(2, false), alone));
  EXPECT_TRUE(states_identical(train(3, true), alone));
}

TEST(HostExperts, ADryRunTakesTheMemoryOfARealOne) {
  const auto peak = [](Job& job) {
    JobContext context(job);
    const auto net = make<TwoExpertLayers>();
    net->shard(context, true);
    const Autocast autocast(context, kBf16);
    net(Batch{context}.floats({300, 10})).backward();
    return job.peak_bytes();
  };
  const fsdp_options options{.device = {kDLCPU, 0}, .threads = 1};
  int64_t real = 0;
  Job::run_on_threads(
      1, [&](Job& job) { real = peak(job); }, options);
  Job dry(DryRun{}, options);
  EXPECT_EQ(peak(dry), real);
}

}  // namespace
}  // namespace fsdp::test
