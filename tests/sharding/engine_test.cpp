// Drives the engine as an embedding trainer would, with a backward pass written by hand.
#include "sharding/engine.h"

#include <cmath>
#include <future>
#include <numeric>

#include "sharding/optimizer.h"
#include "tests/support/ranks.h"
#include "tests/support/state.h"

namespace fsdp {
namespace {

using test::fails_with;
using test::Rank;
using test::run_ranks;

const EngineOptions kSum{.seed = 7, .gradients = EngineOptions::Combine::kSum};
constexpr int64_t kWidth = 19;
constexpr int kLayers = 4;

std::string weight_name(int layer) { return "w" + std::to_string(layer); }

/// y = x W0 W1 W2 W3, with a unit for each matrix. The loss is the sum of y.
class Chain {
 public:
  explicit Chain(Engine& engine, Precision precision = {}) : engine_(engine), dtype_(precision.parameters) {
    for (int layer = 0; layer < kLayers; ++layer) {
      engine.add_unit({weight_name(layer), {{weight_name(layer), {kWidth, kWidth}, Init::normal(0.25F)}}, precision});
    }
  }

  void forward(const std::vector<float>& x) {
    const Tensor input = to_device(engine_.backend().device(), x, {std::ssize(x) / kWidth, kWidth});
    activations_ = {like(input)};
    kernels::copy(engine_.backend(), activations_[0], input);
    for (int layer = 0; layer < kLayers; ++layer) {
      const Lease lease = engine_.acquire(UnitId{layer}, Phase::kForward);
      activations_.push_back(like(input));
      kernels::matmul(engine_.backend(), activations_.back(), activations_[layer],
                      engine_.parameter(ParameterId{layer}));
    }
    grad_ = like(input);
    kernels::fill(engine_.backend(), grad_, 1);
  }

  /// All but the reduction.
  void backward_layer(int layer) {
    const Lease lease = engine_.acquire(UnitId{layer}, Phase::kBackward);
    const Tensor dy = std::exchange(grad_, like(grad_));
    kernels::matmul(engine_.backend(), grad_, dy, engine_.parameter(ParameterId{layer}), {.transpose_b = true});
    kernels::matmul(engine_.backend(), engine_.grad(ParameterId{layer}), activations_[layer], dy,
                    {.transpose_a = true});
  }

  void backward(int from_layer = kLayers - 1) {
    for (int layer = from_layer; layer >= 0; --layer) {
      backward_layer(layer);
      engine_.reduce(UnitId{layer});
    }
    engine_.finish_backward();
  }

 private:
  Tensor like(const Tensor& other) { return Tensor::empty(engine_.backend().device(), other.shape(), dtype_); }

  Engine& engine_;
  DType dtype_;
  std::vector<Tensor> activations_;
  Tensor grad_;
};

/// One, two and no rows in turn.
std::vector<float> micro_batch(int index) { return test::random_floats((index + 1) % 3 * kWidth, 100 + index); }

/// The gradient of W_l is the outer product of the row that enters it and the column that comes back to it.
test::ExactState chain_gradients(const test::ExactState& weights, int micro_batches, double factor) {
  const auto apply = [&](int layer, const std::vector<double>& vector, bool transposed) {
    std::vector<double> result(kWidth);
    for (int64_t at = 0; at < kWidth * kWidth; ++at) {
      const auto [to, from] = transposed ? std::pair(at / kWidth, at % kWidth) : std::pair(at % kWidth, at / kWidth);
      result[to] += weights.at(weight_name(layer))[at] * vector[from];
    }
    return result;
  };
  std::vector<double> row(kWidth);
  for (int index = 0; index < micro_batches; ++index) {
    const std::vector<float> x = micro_batch(index);
    for (size_t at = 0; at < x.size(); ++at) row[at % kWidth] += x[at];
  }
  test::ExactState gradients;
  for (int layer = 0; layer < kLayers; ++layer) {
    std::vector<double> column(kWidth, factor);
    for (int later = kLayers - 1; later > layer; --later) column = apply(later, column, true);
    for (int64_t at = 0; at < kWidth * kWidth; ++at) {
      gradients[weight_name(layer)].push_back(row[at / kWidth] * column[at % kWidth]);
    }
    row = apply(layer, row, false);
  }
  return gradients;
}

void accumulate(Chain& chain, const Rank& rank, int micro_batches) {
  for (int dealt = 0; dealt < micro_batches; dealt += rank.size()) {
    const int index = dealt + rank.index();
    chain.forward(index < micro_batches ? micro_batch(index) : std::vector<float>());
    chain.backward();
  }
}

class EngineOnRanks : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(, EngineOnRanks, testing::Values(1, 2, 3, 5));

// Gradients are near 10 and pass through four fp32 products of 19 terms.
constexpr double kRelative = 1e-5;
constexpr double kAbsolute = 2e-5;

TEST_P(EngineOnRanks, AccumulatesGradientsOverRanksAndMicroBatchesAtAnyOverlap) {
  for (const int prefetch : {0, 1, 3}) {
    run_ranks(GetParam(), [&](const Rank& rank) {
      Engine engine(rank.backend, rank.communicator, {.seed = 7, .gradients = kSum.gradients, .prefetch = prefetch});
      Chain chain(engine);
      accumulate(chain, rank, 2);
      engine.zero_grad();
      accumulate(chain, rank, 7);
      const auto expected = chain_gradients(test::widen(test::full_state(engine)), 7, 1);
      EXPECT_TRUE(
          test::states_close(test::full_state(engine, test::Contents::kGradients), expected, kRelative, kAbsolute));
    });
  }
}

TEST_P(EngineOnRanks, AveragesGradientsByDefault) {
  run_ranks(GetParam(), [](const Rank& rank) {
    Engine engine(rank.backend, rank.communicator, {.alignment = 1});
    Chain chain(engine);
    accumulate(chain, rank, rank.size());
    const auto expected = chain_gradients(test::widen(test::full_state(engine)), rank.size(), 1.0 / rank.size());
    EXPECT_TRUE(
        test::states_close(test::full_state(engine, test::Contents::kGradients), expected, kRelative, kAbsolute));
  });
}

TEST_P(EngineOnRanks, TrainsToTheBitsOfOneRank) {
  const auto train = [](int ranks, bool background, Precision precision) {
    test::State state;
    const auto body = [&](const Rank& rank) {
      Engine engine(rank.backend, rank.communicator, kSum);
      Chain chain(engine, precision);
      Optimizer optimizer(engine, AdamW{.lr = 0.01});
      for (int step = 0; step < 4; ++step) {
        accumulate(chain, rank, 7);
        optimizer.step(1);
        optimizer.zero_grad();
      }
      test::State mine = test::full_state(engine);
      if (rank.index() == 0) state = std::move(mine);
    };
    run_ranks(ranks, body, background);
    return state;
  };
  for (const Precision precision :
       {Precision{}, Precision{DType::kBFloat16}, Precision{DType::kFloat16, DType::kFloat16}}) {
    const test::State alone = train(1, false, precision);
    EXPECT_TRUE(test::states_identical(train(GetParam(), true, precision), alone));
    EXPECT_TRUE(test::states_identical(train(GetParam(), false, precision), alone));
  }
}

TEST_P(EngineOnRanks, GathersTheUpdatedWeightsInTheirOwnDType) {
  run_ranks(GetParam(), [](const Rank& rank) {
    Engine engine(rank.backend, rank.communicator, kSum);
    Chain chain(engine, {DType::kBFloat16});
    Optimizer optimizer(engine, AdamW{.lr = 0.1});
    accumulate(chain, rank, 4);
    optimizer.step();
    const test::ExactState masters = test::widen(test::full_state(engine));

    const Lease lease = engine.acquire(UnitId{1}, Phase::kForward);
    const Tensor gathered = engine.parameter(ParameterId{1});
    const Tensor wide = Tensor::empty(rank.device(), gathered.shape(), DType::kFloat32);
    kernels::copy(rank.backend, wide, gathered);
    EXPECT_EQ(gathered.dtype(), DType::kBFloat16);
    EXPECT_TRUE(test::all_close(to_host<float>(rank.device(), wide), masters.at("w1"), 0x1p-8, 0));  // Half an ulp.
  });
}

TEST(Engine, InitialValuesDependOnSeedAndNameAlone) {
  const ParameterSpec normal{"normal", {50, 100}, Init::normal(2)};
  const ParameterSpec uniform{"uniform", {5001}, Init::uniform(3)};
  const ParameterSpec constant{"constant", {3}, Init::constant(0.5F)};
  const auto initial = [](int ranks, EngineOptions options, const std::vector<UnitSpec>& units) {
    test::State state;
    run_ranks(ranks, [&](const Rank& rank) {
      Engine engine(rank.backend, rank.communicator, options);
      for (const UnitSpec& unit : units) engine.add_unit(unit);
      test::State mine = test::full_state(engine);
      if (rank.index() == 0) state = std::move(mine);
    });
    return state;
  };
  const test::State whole = initial(1, {.seed = 1}, {{"all", {normal, uniform, constant}}});
  EXPECT_TRUE(test::states_identical(
      initial(3, {.seed = 1, .alignment = 1}, {{"a", {constant, uniform}}, {"b", {normal}}}), whole));
  EXPECT_FALSE(test::states_identical(initial(1, {.seed = 2}, {{"all", {normal, uniform, constant}}}), whole));

  const auto deviation = [](const std::vector<float>& x) {
    return std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 0.0) / static_cast<double>(x.size()));
  };
  EXPECT_NEAR(deviation(whole.at("normal")), 2, 0.08);  // Four standard errors.
  EXPECT_NEAR(deviation(whole.at("uniform")), std::sqrt(3), 0.05);
  EXPECT_EQ(whole.at("constant"), std::vector<float>(3, 0.5F));
}

TEST(Engine, ATensorIsValidAgainAfterEachGatherAndNamedWhenItIsNot) {
  run_ranks(2, [](const Rank& rank) {
    Engine engine(rank.backend, rank.communicator);
    const UnitId unit =
        engine.add_unit({"block", {{"first", {200}, Init::constant(1)}, {"second", {2}, Init::constant(2)}}});
    const Tensor saved = engine.parameter(engine.parameters(unit)[1]);
    for (const Phase phase : {Phase::kForward, Phase::kBackward}) {
      EXPECT_TRUE(fails_with([&] { saved.data(); }, {"'second'", "unit block", "not gathered"}));
      const Lease outer = engine.acquire(unit, phase);
      { const Lease inner = engine.acquire(unit, phase); }
      EXPECT_EQ(to_host<float>(rank.device(), saved), (std::vector<float>{2, 2}));
    }
    EXPECT_EQ(rank.device().pool(Use::kGathered).stats().live_bytes, 0);
  });
}

TEST(Engine, AnUpdateReplacesCopiesThatWereKeptOrPrefetched) {
  run_ranks(2, [](const Rank& rank) {
    Engine engine(rank.backend, rank.communicator);
    engine.add_unit({"kept", {{"a", {300}, Init::constant(0)}}, {}, false});
    engine.add_unit({"prefetched", {{"b", {300}, Init::constant(0)}}});
    const auto read = [&](int index) {
      const Lease lease = engine.acquire(UnitId{index}, Phase::kForward);
      return to_host<float>(rank.device(), engine.parameter(ParameterId{index}));
    };
    for (const float value : {1.0F, 2.0F, 3.0F}) {
      engine.update_shards([&] {
        for (const ParameterId id : engine.parameters()) kernels::fill(rank.backend, engine.shard(id).weights, value);
      });
      EXPECT_EQ(read(0), std::vector<float>(300, value));
      EXPECT_NO_THROW(engine.parameter(ParameterId{0}).data());
      if (value != 2) {
        EXPECT_EQ(read(1), std::vector<float>(300, value));
      }
    }
  });
}

TEST(Engine, LargeAndSmallUnitsThatAlternateDoNotFragmentMemory) {
  run_ranks(2, [](const Rank& rank) {
    constexpr int kUnits = 6;
    Engine engine(rank.backend, rank.communicator);
    for (int unit = 0; unit < kUnits; ++unit) {
      engine.add_unit({weight_name(unit), {{weight_name(unit), {unit % 2 == 0 ? 200'000 : 33'000}}}});
    }
    Optimizer optimizer(engine, Sgd{});
    const auto step = [&] {
      for (int unit = 0; unit < kUnits; ++unit) const Lease lease = engine.acquire(UnitId{unit}, Phase::kForward);
      for (int unit = kUnits - 1; unit >= 0; --unit) {
        const Lease lease = engine.acquire(UnitId{unit}, Phase::kBackward);
        kernels::copy(rank.backend, engine.grad(ParameterId{unit}), engine.parameter(ParameterId{unit}));
        engine.reduce(UnitId{unit});
      }
      engine.finish_backward();
      optimizer.step();
      optimizer.zero_grad();
    };
    step();
    for (const Use use : {Use::kGathered, Use::kReduce}) {
      const PoolStats stats = rank.device().pool(use).stats();
      EXPECT_LE(stats.reserved_bytes, stats.peak_live_bytes + stats.peak_live_bytes / 20) << to_string(use);
    }
    const int64_t warm = rank.device().total_stats().system_allocations;
    step();
    step();
    EXPECT_EQ(rank.device().total_stats().system_allocations, warm);
  });
}

TEST(Engine, MisuseIsRefusedWithItsRemedy) {
  run_ranks(2, [](const Rank& rank) {
    Engine engine(rank.backend, rank.communicator);
    const UnitId unit = engine.add_unit({"block", {{"weight", {4}, {}, true, {"tied"}}, {"frozen", {4}, {}, false}}});
    EXPECT_TRUE(fails_with([&] { engine.add_unit({"again", {{"tied", {1}}}}); }, {"two parameters", "'tied'"}));
    EXPECT_TRUE(fails_with([&] { engine.add_unit({"int", {{"x", {1}}}, {DType::kInt32}}); }, {"int32", "fp32"}));
    EXPECT_TRUE(fails_with([&] { engine.reduce(UnitId{3}); }, {"no unit 3"}));
    engine.zero_grad();
    EXPECT_TRUE(fails_with([&] { engine.grad(ParameterId{1}); }, {"'frozen'", "no gradient"}));
    {
      const Lease lease = engine.acquire(unit, Phase::kForward);
      EXPECT_TRUE(fails_with([&] { engine.update_shards([] {}); }, {"unit block", "leased"}));
    }
    const Tensor grad = engine.grad(ParameterId{0}).tensor;
    kernels::fill(rank.backend, grad, 1);
    EXPECT_TRUE(fails_with([&] { engine.finish_backward(); }, {"unit block", "not reduced"}));
    engine.reduce(unit);
    EXPECT_TRUE(fails_with([&] { grad.data(); }, {"'weight'", "after the reduction"}));
    EXPECT_TRUE(fails_with([&] { engine.update_shards([] {}); }, {"during backward"}));
  });
}

TEST(Engine, RanksWithDifferentSeedsFail) {
  const auto body = [](const Rank& rank) {
    const Engine engine(rank.backend, rank.communicator, {.seed = rank.index() == 2 ? 5U : 4U});
  };
  EXPECT_TRUE(fails_with([&] { run_ranks(3, body); }, {"seed 4", "seed 5", "rank 2"}));
}

TEST(Engine, ARankThatSkipsAUnitOfTheSameSizeFailsNamingBoth) {
  const auto body = [](const Rank& rank) {
    Engine engine(rank.backend, rank.communicator);
    const Chain chain(engine);
    const Lease lease = engine.acquire(UnitId{rank.index() == 1 ? 2 : 1}, Phase::kForward);
    engine.agree_on_used();
    rank.device().compute().synchronize();
  };
  EXPECT_TRUE(fails_with([&] { run_ranks(2, body); }, {"unit w1", "unit w2", "rank 1"}));
}

// Rank 1 stands still until rank 0 has computed the next layer. Rank 0 can do that only if the layer was prefetched,
// and if the reduction that still lacks rank 1 does not hold up its compute.
TEST(HostEngine, ComputeOverlapsTheNextGatherAndTheLastReduction) {
  std::promise<void> computed;
  run_ranks(2, [&](const Rank& rank) {
    Engine engine(rank.backend, rank.communicator, kSum);
    Chain chain(engine);
    chain.forward(micro_batch(rank.index()));
    chain.backward_layer(3);
    if (rank.index() == 1) {
      EXPECT_EQ(computed.get_future().wait_for(std::chrono::seconds(30)), std::future_status::ready);
    }
    engine.reduce(UnitId{3});
    chain.backward_layer(2);
    if (rank.index() == 0) computed.set_value();
    engine.reduce(UnitId{2});
    chain.backward(1);
    const auto expected = chain_gradients(test::widen(test::full_state(engine)), 2, 1);
    EXPECT_TRUE(
        test::states_close(test::full_state(engine, test::Contents::kGradients), expected, kRelative, kAbsolute));
  });
}

}  // namespace
}  // namespace fsdp
