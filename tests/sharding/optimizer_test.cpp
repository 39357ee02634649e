#include "sharding/optimizer.h"

#include <cmath>

#include "sharding/clip.h"
#include "tests/support/ranks.h"
#include "tests/support/state.h"

namespace fsdp {
namespace {

using test::fails_with;
using test::Rank;
using test::run_ranks;

void write_grad(Engine& engine, ParameterId id, const std::vector<float>& values) {
  kernels::copy(engine.backend(), engine.grad(id), to_device(engine.backend().device(), values, engine.spec(id).shape));
}

void reduce_only_unit(Engine& engine) {
  engine.reduce(UnitId{0});
  engine.finish_backward();
}

/// One parameter under PyTorch's rules, in fp64.
struct Reference {
  void step(const AdamW& rule, const std::vector<double>& grad) {
    ++steps;
    for (size_t i = 0; i < grad.size(); ++i) {
      first[i] = rule.beta1 * first[i] + (1 - rule.beta1) * grad[i];
      second[i] = rule.beta2 * second[i] + (1 - rule.beta2) * grad[i] * grad[i];
      const double deviation = std::sqrt(second[i] / (1 - std::pow(rule.beta2, steps)));
      weights[i] -= rule.lr * rule.weight_decay * weights[i];
      weights[i] -= rule.lr * first[i] / (1 - std::pow(rule.beta1, steps)) / (deviation + rule.epsilon);
    }
  }

  void step(const Sgd& rule, const std::vector<double>& grad) {
    for (size_t i = 0; i < grad.size(); ++i) {
      first[i] = rule.momentum * first[i] + grad[i] + rule.weight_decay * weights[i];
      weights[i] -= rule.lr * first[i];
    }
  }

  std::vector<double> weights;
  std::vector<double> first = std::vector<double>(weights.size());
  std::vector<double> second = first;
  int steps = 0;
};

struct Case {
  ParameterSpec spec;
  int group;                            // Or -1.
  bool (*is_used)(int step, int rank);  // Whether that rank writes a gradient.
};

const std::vector<UpdateRule>& rules() {
  static const std::vector<UpdateRule> all{AdamW{.lr = 0.01, .beta2 = 0.99, .weight_decay = 0.1},
                                           Sgd{.lr = 0.1, .momentum = 0.9, .weight_decay = 0.05}, Sgd{.lr = 0.2}};
  return all;
}

std::vector<Case> cases() {
  const auto always = [](int /*step*/, int /*rank*/) { return true; };
  const auto never = [](int /*step*/, int /*rank*/) { return false; };
  const Init init = Init::normal(1);
  return {{{"matrix", {23, 17}, init}, 0, always},
          {{"scalar", {}, init}, 0, always},
          {{"empty", {0}, init}, 0, always},
          {{"seldom", {130}, init}, 0, [](int step, int /*rank*/) { return step == 0 || step == 4; }},
          {{"on_one_rank", {3}, init}, 0, [](int /*step*/, int rank) { return rank == 0; }},
          {{"never", {70}, init}, 0, never},
          {{"frozen", {40}, init, false}, 0, never},
          {{"momentum", {257}, init}, 1, [](int step, int /*rank*/) { return step != 2; }},
          {{"ungrouped", {5}, init}, -1, always},
          {{"plain", {1}, init}, 2, always}};
}

/// Of a fixed sign, since AdamW turns a sum that cancels into noise.
std::vector<float> local_gradient(const ParameterSpec& spec, int index, int step, int rank) {
  std::vector<float> values = test::random_floats(spec.shape.numel(), 1000 * index + 10 * step + rank);
  for (float& value : values) value = 0.1F + std::abs(value);
  return values;
}

/// Returns the norm before clipping.
double reference_step(std::vector<Reference>& references, int step, int ranks, double max_norm) {
  const std::vector<Case> all = cases();
  std::map<int, std::vector<double>> grads;
  for (int index = 0; index < std::ssize(all); ++index) {
    for (int rank = 0; rank < ranks; ++rank) {
      if (!all[index].is_used(step, rank)) continue;
      const std::vector<float> local = local_gradient(all[index].spec, index, step, rank);
      grads[index].resize(local.size());
      for (size_t i = 0; i < local.size(); ++i) grads[index][i] += local[i];
    }
  }
  double norm = 0;
  for (const auto& [index, grad] : grads) {
    for (const double value : grad) norm = std::hypot(norm, value);
  }
  for (auto& entry : grads) {
    for (double& value : entry.second) value *= std::min(1.0, max_norm / (norm + 1e-6));
    if (const int group = all[entry.first].group; group >= 0) {
      if (const auto* adamw = rules()[group].target<AdamW>()) references[entry.first].step(*adamw, entry.second);
      if (const auto* sgd = rules()[group].target<Sgd>()) references[entry.first].step(*sgd, entry.second);
    }
  }
  return norm;
}

void expect_pytorchs_updates(const Rank& rank, int64_t alignment) {
  const std::vector<Case> all = cases();
  Engine engine(rank.backend, rank.communicator, {.gradients = EngineOptions::Combine::kSum, .alignment = alignment});
  UnitSpec unit{"all"};
  std::vector<ParameterGroup> groups;
  for (const UpdateRule& rule : rules()) groups.push_back({rule});
  for (int index = 0; index < std::ssize(all); ++index) {
    unit.parameters.push_back(all[index].spec);
    if (all[index].group >= 0) groups[all[index].group].parameters.push_back(ParameterId{index});
  }
  engine.add_unit(unit);
  Optimizer optimizer(engine, groups);
  test::ExactState expected = test::widen(test::full_state(engine));
  const test::State initial = test::full_state(engine);
  std::vector<Reference> references;
  references.reserve(all.size());
  for (const Case& each : all)
    references.push_back({each.spec.shape.numel() > 0 ? expected.at(each.spec.name) : std::vector<double>()});

  for (int step = 0; step < 6; ++step) {
    for (int index = 0; index < std::ssize(all); ++index) {
      if (!all[index].is_used(step, rank.index())) continue;
      write_grad(engine, ParameterId{index}, local_gradient(all[index].spec, index, step, rank.index()));
    }
    reduce_only_unit(engine);
    const float max_norm = step % 2 == 0 ? 5 : INFINITY;
    const double norm = reference_step(references, step, rank.size(), max_norm);
    EXPECT_NEAR(to_host<float>(rank.device(), optimizer.step(max_norm))[0], norm, 1e-6 * norm);
    optimizer.zero_grad();
  }

  for (int index = 0; index < std::ssize(all); ++index) {
    if (!references[index].weights.empty()) expected[all[index].spec.name] = references[index].weights;
  }
  const test::State trained = test::full_state(engine);
  EXPECT_TRUE(test::states_close(trained, expected, 1e-5, 2e-6));  // Six steps' rounding of weights up to 10.
  for (const char* name : {"never", "frozen", "ungrouped"})
    EXPECT_TRUE(test::same_bits(trained.at(name), initial.at(name)));
}

class OptimizerOnRanks : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(, OptimizerOnRanks, testing::Values(1, 2, 3, 4));

TEST_P(OptimizerOnRanks, MatchesPyTorchWithGroupsTinyTensorsAndUnusedParameters) {
  for (const int64_t alignment : {1, 128}) {
    run_ranks(GetParam(), [&](const Rank& rank) { expect_pytorchs_updates(rank, alignment); });
  }
}

TEST_P(OptimizerOnRanks, ClipsByTheGlobalNorm) {
  run_ranks(GetParam(), [](const Rank& rank) {
    Engine engine(rank.backend, rank.communicator, {.alignment = 1});
    engine.add_unit({"unit", {{"w", {3}}}});
    write_grad(engine, ParameterId{0}, {3, 4, 12});
    reduce_only_unit(engine);
    EXPECT_FLOAT_EQ(to_host<float>(rank.device(), clip_grad_norm(engine, 1))[0], 13);
    const test::ExactState clipped{{"w", {3.0 / 13, 4.0 / 13, 12.0 / 13}}};
    EXPECT_TRUE(test::states_close(test::full_state(engine, test::Contents::kGradients), clipped, 1e-6, 0));
  });
}

TEST_P(OptimizerOnRanks, ANonFiniteGradientOnOneRankChangesNoWeightOnAny) {
  run_ranks(GetParam(), [](const Rank& rank) {
    Engine engine(rank.backend, rank.communicator);
    engine.add_unit({"unit", {{"w", {500}, Init::normal(1)}}});
    Optimizer optimizer(engine, AdamW{});
    const test::State before = test::full_state(engine);
    for (const float poison : {INFINITY, NAN}) {
      std::vector<float> grad(500, 1);
      if (rank.index() == rank.size() - 1) grad[3] = poison;
      write_grad(engine, ParameterId{0}, grad);
      reduce_only_unit(engine);
      EXPECT_FALSE(std::isfinite(to_host<float>(rank.device(), optimizer.step(1))[0]));
      optimizer.zero_grad();
    }
    EXPECT_TRUE(test::states_identical(test::full_state(engine), before));
  });
}

TEST(Optimizer, KeepsNoStateThatItDoesNotNeed) {
  run_ranks(2, [](const Rank& rank) {
    Engine engine(rank.backend, rank.communicator);
    engine.add_unit({"unit", {{"adapter", {256}}, {"frozen", {1 << 16}, {}, false}}});
    write_grad(engine, ParameterId{0}, std::vector<float>(256, 1));
    reduce_only_unit(engine);
    const auto state_bytes = [&](const UpdateRule& rule) {
      Optimizer optimizer(engine, rule);
      optimizer.step();
      return rank.device().pool(Use::kOptimizer).stats().live_bytes;
    };
    EXPECT_EQ(rank.device().pool(Use::kGradients).stats().live_bytes, 512);
    EXPECT_EQ(state_bytes(Sgd{}), 0);
    EXPECT_EQ(state_bytes(Sgd{.momentum = 0.9}), 512);
    EXPECT_EQ(state_bytes(AdamW{}), 1024);
  });
}

TEST(Optimizer, RefusesBadSettings) {
  run_ranks(1, [](const Rank& rank) {
    Engine engine(rank.backend, rank.communicator);
    engine.add_unit({"unit", {{"w", {3}}}});
    const std::vector<ParameterGroup> twice(2, {Sgd{}, engine.parameters()});
    EXPECT_TRUE(fails_with([&] { const Optimizer made(engine, twice); }, {"'w'", "twice"}));
    EXPECT_TRUE(fails_with([&] { const Optimizer made(engine, AdamW{.beta2 = 1}); }, {"beta2", "below 1"}));
    Optimizer optimizer(engine, Sgd{});
    EXPECT_TRUE(fails_with([&] { optimizer.set_lr(NAN); }, {"learning rate"}));
    EXPECT_TRUE(fails_with([&] { optimizer.step(0); }, {"norm of 0"}));
    engine.add_unit({"late", {{"v", {3}}}});
    EXPECT_TRUE(fails_with([&] { optimizer.step(); }, {"after the optimizer"}));
  });
}

}  // namespace
}  // namespace fsdp
