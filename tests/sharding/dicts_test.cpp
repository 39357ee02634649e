// Full and sharded state dicts, and exports.
#include "sharding/weight_files.h"
#include "sharding/weights_writer.h"
#include "tests/sharding/toy.h"

namespace fsdp::test {
namespace {

using Names = std::vector<std::string>;

struct Dicts {
  StateDict model, optimizer;
};

TEST(StateDicts, HoldWholeArraysUnderTheirOwnNames) {
  run_ranks(3, [](const Rank& rank) {
    Toy toy(rank, {.precision = {DType::kBFloat16}, .rule = Sgd{.lr = 0.1, .momentum = 0.9}});
    toy.step(2);
    const StateDict model = toy.job.full_state_dict();
    EXPECT_EQ(model.size(), 8 + 1 + 2);
    EXPECT_EQ(model.at("head").shape(), Shape({37, 29}));
    const State values = as_floats(model);
    EXPECT_EQ(values.at("head"), weights_of(toy.job).at("table"));
    EXPECT_EQ(values.at("mean"), std::vector(3, -1.0F));
    EXPECT_EQ(model.at("count").values<int64_t>()[0], 7);

    const StateDict optimizer = toy.job.full_state_dict(StateOf::kOptimizer, GatherTo::kRankZero);
    EXPECT_EQ(optimizer.size(), rank.index() == 0 ? 7 * 2 : 0);
    EXPECT_FALSE(optimizer.contains("frozen/step"));
    EXPECT_EQ(toy.job.full_state_dict(StateOf::kModel, GatherTo::kRankZero).size(),
              rank.index() == 0 ? model.size() : 0);
  });
}

TEST(StateDicts, CarryARunToOtherRanksAndUnitsByLoadingOrScattering) {
  Dicts saved;
  State expected;
  run_ranks(2, [&](const Rank& rank) {
    Toy toy(rank);
    toy.train(1, 3);
    Dicts mine{toy.job.full_state_dict(), toy.job.full_state_dict(StateOf::kOptimizer)};
    toy.train(4, 6);
    const State last = toy.state();
    if (rank.index() == 0) std::tie(saved, expected) = std::tuple(mine, last);
  });
  run_ranks(3, [&](const Rank& rank) {
    for (const bool scatter : {false, true}) {
      Toy toy(rank,
              {.engine = {.seed = 9}, .units = scatter ? ToyOptions::Units::kOne : ToyOptions::Units::kUnflattened});
      if (scatter) {
        toy.job.scatter_state_dict(rank.index() == 0 ? saved.model : StateDict());
        toy.job.scatter_state_dict(rank.index() == 0 ? saved.optimizer : StateDict(), StateOf::kOptimizer);
      } else {
        toy.job.load_state_dict(saved.model);
        toy.job.load_state_dict(saved.optimizer, StateOf::kOptimizer);
      }
      toy.train(4, 6);
      EXPECT_TRUE(states_identical(toy.state(), expected));
    }
  });
}

TEST(StateDicts, ShardedStateDictsLoadInPlaceAndConsolidateOffline) {
  std::vector<StateDict> models(4), optimizers(4);
  State expected;
  run_ranks(4, [&](const Rank& rank) {
    Toy toy(rank, {.engine = {.alignment = 1, .offload = {.to = Offload::kDisk}}, .units = ToyOptions::Units::kOne});
    toy.train(1, 2);
    const State before = toy.state();
    const StateDict& model = models[3 - rank.index()] = toy.job.sharded_state_dict();
    const StateDict& optimizer = optimizers[rank.index()] = toy.job.sharded_state_dict(StateOf::kOptimizer);
    toy.step(3);
    toy.job.load_state_dict(model);
    toy.job.load_state_dict(optimizer, StateOf::kOptimizer);
    EXPECT_TRUE(states_identical(toy.state(), before));
    if (rank.index() == 0) expected = before;

    // 1,212 trainable elements make four shards of 303, and 15 frozen ones four of 4.
    const ShardMetadata metadata = toy.job.shard_metadata();
    EXPECT_EQ(metadata.shards.at(0).numel, 303);
    EXPECT_EQ(metadata.shards.at(0).members.at(0).first, 303 * rank.index());
    EXPECT_EQ(metadata.shards.at(1).padding, rank.index() == 3 ? 1 : 0);
    EXPECT_EQ(metadata.buffers, Names({"mean", "count"}));
    toy.engine.host().barrier();
    EXPECT_TRUE(fails_with([&] { toy.job.load_state_dict(models[0]); }, {"on rank 0", "'table'", "consolidate"}));
  });

  State joined = as_floats(consolidate(models));
  joined.merge(as_floats(consolidate(optimizers)));
  EXPECT_TRUE(states_identical(joined, expected));
  EXPECT_TRUE(fails_with([] { consolidate({}); }, {"no shards"}));
  models.erase(models.begin() + 2);
  EXPECT_TRUE(fails_with([&] { consolidate(models); }, {"do not cover", "every rank"}));
  const StateDict partial = consolidate(models, Strictness::kLenient);
  EXPECT_TRUE(partial.contains("rare") && !partial.contains("table"));
  const StateEntry rare = models[0].at("rare");
  models[0]["rare"] = {{65, 2}, rare.dtype(), rare.first(), rare.numel()};
  EXPECT_TRUE(fails_with([&] { consolidate(models, Strictness::kLenient); }, {"disagree", "'rare'"}));
}

TEST(StateDicts, StrictLoadingChangesNothingAndLenientLoadingReports) {
  run_ranks(2, [](const Rank& rank) {
    Toy toy(rank);
    StateDict state = toy.job.full_state_dict();
    toy.step(1);
    const State trained = toy.state();
    state.erase("table");  // Its other name serves.
    state.erase("rare");
    EXPECT_TRUE(fails_with([&] { toy.job.load_state_dict(state); }, {"lacks 'rare'"}));
    EXPECT_TRUE(fails_with([&] { toy.job.scatter_state_dict(state); }, {"lacks 'rare'"}));
    state["rare"] = StateEntry({rank.index() == 1 ? 13 : 130});
    EXPECT_TRUE(fails_with([&] { toy.job.load_state_dict(state, StateOf::kModel, Strictness::kLenient); },
                           {"on rank 1", "[13]", "[130]"}));
    state["rare"] = StateEntry({130}, DType::kBFloat16);
    state["extra"] = StateEntry({1});
    EXPECT_TRUE(fails_with([&] { toy.job.load_state_dict(state); }, {"holds 'extra'"}));
    EXPECT_TRUE(states_identical(toy.state(), trained));

    state.erase("three");
    const LoadReport report = toy.job.load_state_dict(state, StateOf::kModel, Strictness::kLenient);
    EXPECT_EQ(report.missing, Names{"three"});
    EXPECT_EQ(report.unexpected, Names{"extra"});
    const State loaded = toy.state();
    EXPECT_EQ(loaded.at("three"), trained.at("three"));
    EXPECT_EQ(loaded.at("rare"), std::vector(130, 0.0F));
    EXPECT_EQ(loaded.at("table"), as_floats({*state.find("head")}).at("head"));
  });
}

TEST(Export, NeedsNoRoomForAUnitAndSplitsIntoIndexedFiles) {
  const ScratchFolder folder;
  constexpr int64_t kNumel = 1001;
  const auto declare = [](Engine& engine) {
    for (int i = 0; i < 32; ++i)
      engine.add_unit({std::to_string(i), {{"w" + std::to_string(i), {kNumel}, Init::normal(1)}}});
  };
  run_ranks(3, [&](const Rank& rank) {
    Engine engine(rank.backend, rank.communicator);
    declare(engine);
    for (const Use use : kUses) rank.device().pool(use).set_limit(rank.device().pool(use).stats().reserved_bytes);
    save_weights(engine, folder.path(), {.max_file_bytes = 10 * kNumel * 4});
  });
  std::vector<Path> parts;
  for (const char* number : {"1", "2", "3", "4"})
    parts.push_back(folder / ("model-0000" + std::string(number) + "-of-00004.safetensors"));
  const std::string index = file_contents(folder / kWeightsIndexFile);
  EXPECT_NE(index.find(R"("total_size": 128128)"), std::string::npos);
  EXPECT_NE(index.find(R"("w31": "model-00004-of-00004.safetensors")"), std::string::npos);
  run_ranks(1, [&](const Rank& rank) {
    Engine original(rank.backend, rank.communicator), loaded(rank.backend, rank.communicator, {.seed = 1});
    declare(original);
    declare(loaded);
    WeightFiles(parts).load(loaded);
    EXPECT_TRUE(states_identical(full_state(loaded), full_state(original)));
  });
}

TEST(HostExport, RefusesAWeightThatFp16CannotHold) {
  const ScratchFolder folder;
  {
    WeightsWriter writer(folder.path(), {{"w", DType::kFloat32, {1}}}, {.dtype = DType::kFloat16});
    const std::array large{-70000.0F};
    EXPECT_TRUE(fails_with([&] { writer.append("w", Tensor::borrow(large)); }, {"'w'", "bf16"}));
  }
  EXPECT_TRUE(std::filesystem::is_empty(folder.path()));
}

}  // namespace
}  // namespace fsdp::test
