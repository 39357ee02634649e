// A sharding group of one rank needs no NCCL, and has backward write straight into its gradient shards.
#include <cmath>

#include "sharding/clip.h"
#include "sharding/engine.h"
#include "tests/platform/emulated.h"
#include "tests/support/state.h"

namespace fsdp::test {
namespace {

using SingleRank = Emulated;

constexpr int kGradientCount = 3;
constexpr std::array<int64_t, kGradientCount> kGradientSizes{131, 5, 300};
constexpr int kPasses = 3;
const EngineOptions kUnsharded{.gradients = EngineOptions::Combine::kSum, .shard_size = 1};

std::string parameter_name(int id) { return "p" + std::to_string(id); }

/// The first unit has two parameters, and the second has one.
void add_two_units(Engine& engine, Precision precision = {DType::kBFloat16}, std::vector<std::string> aliases = {}) {
  const auto spec = [](int id) { return ParameterSpec{parameter_name(id), {kGradientSizes.at(id)}}; };
  ParameterSpec last = spec(2);
  last.aliases = std::move(aliases);
  engine.add_unit({"first", {spec(0), spec(1)}, precision});
  engine.add_unit({"second", {last}, precision});
}

/// Returns small integers, whose sums are exact in any order and in bf16, or nothing where the rank leaves the
/// parameter unused. In each pass, one rank in three writes no gradient of the second unit at all.
std::vector<float> gradient_of(int rank, int pass, int id) {
  std::vector<float> values((rank + pass + id) % 3 == 0 ? 0 : kGradientSizes.at(id));
  for (int i = 0; i < std::ssize(values); ++i) values[i] = static_cast<float>((i * 5 + rank * 3 + pass + id) % 7) - 2;
  return values;
}

void backward_pass(Engine& engine, const Rank& rank, int pass) {
  for (int id = kGradientCount - 1; id >= 0; --id) {
    const std::vector<float> values = gradient_of(rank.index(), pass, id);
    if (!values.empty()) {
      kernels::copy(rank.backend, engine.grad(ParameterId{id}), to_device(rank.device(), values, {std::ssize(values)}));
    }
    if (id != 1) engine.reduce(engine.unit_of(ParameterId{id}));
  }
  engine.finish_backward();
}

/// Runs two steps, the second over what the first has left in the shards. All passes but the last use `early`.
void check_accumulation(Engine& engine, const Rank& rank, Sync early = Sync::kAll, double factor = 1) {
  for (const int first : {0, 4}) {
    ExactState expected;
    for (int id = 0; id < kGradientCount; ++id) expected[parameter_name(id)].resize(kGradientSizes.at(id));
    engine.zero_grad();
    for (int pass = first; pass < first + kPasses; ++pass) {
      engine.set_sync(pass + 1 < first + kPasses ? early : Sync::kAll);
      backward_pass(engine, rank, pass);
      for (int peer = 0; peer < rank.size(); ++peer) {
        for (int id = 0; id < kGradientCount; ++id) {
          double* sum = expected[parameter_name(id)].data();
          for (const float value : gradient_of(peer, pass, id)) *sum++ += factor * value;
        }
      }
    }
    EXPECT_TRUE(states_close(full_state(engine, Contents::kGradients), expected, 0, 0));
  }
}

int64_t peak_of(const Rank& rank, Use use) { return rank.device().pool(use).stats().peak_live_bytes; }

TEST_F(SingleRank, AJobOfOneRankMakesNoNcclCommunicator) {
  for (const bool deterministic : {false, true}) {
    const auto body = [](const Rank& rank) {
      Engine engine(rank.backend, rank.communicator);
      add_two_units(engine);
      check_accumulation(engine, rank);
      EXPECT_EQ(emulator::counters(0).communicators, 0);
      EXPECT_EQ(peak_of(rank, Use::kStaging), 0);
    };
    run_on_gpus(1, body, {.deterministic = deterministic});
  }
}

TEST_F(SingleRank, GroupsOfOneRankMakeNoNcclCommunicator) {
  run_on_gpus(2, [](const Rank& rank) {
    const Engine engine(rank.backend, rank.communicator, kUnsharded);
    EXPECT_EQ(emulator::counters(rank.index()).communicators, 2);  // The job's, and that of the replicas.
  });
}

TEST_F(SingleRank, GradientsAccumulateWithoutAReduceBufferUnderEverySchedule) {
  for (const int ranks : {1, 3}) {
    for (const Sync early : {Sync::kAll, Sync::kShardGroup}) {
      const auto body = [&](const Rank& rank) {
        Engine engine(rank.backend, rank.communicator, kUnsharded);
        add_two_units(engine);
        check_accumulation(engine, rank, early);
        EXPECT_EQ(peak_of(rank, Use::kReduce), 0);
      };
      for_each_schedule([&] { run_on_gpus(ranks, body); }, 8);
    }
  }
}

TEST_F(SingleRank, WhatCannotBeWrittenInPlaceTakesAReduceBuffer) {
  struct Case {
    const char* name;
    EngineOptions options = kUnsharded;
    Precision precision = {DType::kBFloat16};
    std::vector<std::string> aliases;
    Sync early = Sync::kShardGroup;
    bool deterministic = false;
    float divisor = 1;
  };
  const auto with = [](const auto& change) {
    EngineOptions options = kUnsharded;
    change(options);
    return options;
  };
  const std::vector<Case> cases{
      {.name = "deterministic", .deterministic = true},
      {.name = "bf16 gradients", .precision = {DType::kBFloat16, DType::kBFloat16}},
      {.name = "a tied parameter", .aliases = {"head"}},
      {.name = "no sync", .early = Sync::kNone},
      {.name = "a divide factor", .divisor = 4},
      {.name = "offload", .options = with([](EngineOptions& options) { options.offload.to = Offload::kHost; })},
      {.name = "coalescing", .options = with([](EngineOptions& options) { options.bucket_cap_bytes = 1600; })},
      {.name = "switched off", .options = with([](EngineOptions& options) { options.accumulate_in_place = false; })}};
  for (const Case& each : cases) {
    const auto body = [&](const Rank& rank) {
      SCOPED_TRACE(each.name);
      Engine engine(rank.backend, rank.communicator, each.options);
      add_two_units(engine, each.precision, each.aliases);
      for (const int unit : {0, 1}) engine.set_divide_factors(UnitId{unit}, {.post = each.divisor});
      check_accumulation(engine, rank, each.early, 1 / each.divisor);
      EXPECT_GT(peak_of(rank, Use::kReduce), 0);
    };
    for (const int ranks : {1, 2}) {
      for_each_schedule([&] { run_on_gpus(ranks, body, {.deterministic = each.deterministic}); }, 2);
    }
  }
}

TEST_F(SingleRank, WithoutAccumulationInPlaceEachPassBeginsByOverwriting) {
  run_on_gpus(1, [](const Rank& rank) {
    Engine engine(rank.backend, rank.communicator, {.accumulate_in_place = false});
    add_two_units(engine);
    backward_pass(engine, rank, 0);
    EXPECT_EQ(engine.grad(ParameterId{1}).write, kernels::Write::kOverwrite);
    EXPECT_EQ(engine.grad(ParameterId{1}).write, kernels::Write::kAdd);
  });
}

TEST_F(SingleRank, AStepWhoseNormIsNotFiniteLeavesNothingInThePadding) {
  run_on_gpus(1, [](const Rank& rank) {
    Engine engine(rank.backend, rank.communicator);
    add_two_units(engine);
    const auto norm_of = [&](float value) {
      engine.zero_grad();
      kernels::fill(rank.backend, engine.grad(ParameterId{2}).tensor, value);
      engine.reduce(UnitId{1});
      engine.finish_backward();
      return to_host<float>(rank.device(), clip_grad_norm(engine, 1)).front();
    };
    EXPECT_TRUE(std::isnan(norm_of(NAN)));
    EXPECT_FLOAT_EQ(norm_of(1), std::sqrt(300.0F));
  });
}

}  // namespace
}  // namespace fsdp::test
