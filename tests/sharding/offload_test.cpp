// Gradients and updates wherever shards are kept, and however the ranks are grouped.
#include <atomic>
#include <cmath>
#include <thread>

#include "tests/sharding/file_faults.h"
#include "tests/sharding/toy.h"
#include "tests/support/spy.h"

namespace fsdp::test {
namespace {

constexpr std::array kOffloads{Offload::kNone, Offload::kHost, Offload::kDisk};
constexpr auto kSum = EngineOptions::Combine::kSum;
constexpr float kNoLimit = std::numeric_limits<float>::infinity();
constexpr ParameterId kFirst{0};

/// Gives each parameter of every unit these gradients.
void backward(Engine& engine, const std::vector<UnitId>& units, const std::vector<float>& values) {
  for (const UnitId unit : units) {
    const Lease lease = engine.acquire(unit, Phase::kBackward);
    for (const ParameterId id : engine.parameters(unit)) {
      kernels::copy(engine.backend(), engine.grad(id),
                    to_device(engine.backend().device(), values, engine.spec(id).shape));
    }
    engine.reduce(unit);
  }
  engine.finish_backward();
}

float read(const Rank& rank, const Tensor& scalar) { return to_host<float>(rank.device(), scalar).front(); }

TEST(Offload, KeepsAccumulatedGradients) {
  run_ranks(2, [](const Rank& rank) {
    for (const Offload offload : kOffloads) {
      Engine engine(rank.backend, rank.communicator, {.offload = {.to = offload, .chunk_numel = 128}});
      const std::vector units{engine.add_unit({"a", {{"w", {1500}}}}), engine.add_unit({"b", {{"v", {1500}}}})};
      Optimizer optimizer(engine, Sgd{.lr = 1});
      for (int step = 1; step <= 3; ++step) {
        for (const float gradient : {1.0F, 10.0F, 100.0F, 1000.0F})
          backward(engine, units, std::vector(1500, gradient));
        EXPECT_EQ(full_state(engine, Contents::kGradients).at("w"), std::vector(1500, 1111.0F));
        optimizer.step();
        optimizer.zero_grad();
        EXPECT_EQ(full_state(engine).at("v"), std::vector(1500, -1111.0F * static_cast<float>(step)));
      }
    }
  });
}

TEST(Offload, TrainsAwkwardParametersAsTheDeviceDoes) {
  for (const int ranks : {1, 4}) {
    run_ranks(ranks, [](const Rank& rank) {
      std::vector<State> results;
      for (const Offload offload : kOffloads) {
        Toy toy(rank, {.engine = {.offload = {.to = offload, .chunk_numel = 128}}});
        toy.train(1, 5);
        results.push_back(toy.state());
      }
      EXPECT_EQ(results[0].at("rare/step")[0], 2);
      EXPECT_EQ(results[0].at("never/step")[0], 0);
      EXPECT_TRUE(states_identical(results[2], results[1]));
      EXPECT_TRUE(device_under_test() == DeviceChoice::kCpu ? states_identical(results[1], results[0])
                                                            : states_close(results[1], widen(results[0]), 1e-5, 1e-7));
    });
  }
}

TEST(Offload, LeavesNoStateOnTheDeviceAndShowsShardsOnTheHost) {
  run_ranks(2, [](const Rank& rank) {
    const bool on_gpu = device_under_test() != DeviceChoice::kCpu;
    Engine engine(rank.backend, rank.communicator, {.offload = {.to = on_gpu ? Offload::kHost : Offload::kDisk}});
    const std::vector units{engine.add_unit({"a", {{"w", {256}}}, {DType::kBFloat16}})};
    Optimizer optimizer(engine, AdamW{.lr = 1, .weight_decay = 0});
    backward(engine, units, std::vector(256, 2.0F));
    optimizer.step();
    for (const Use use : {Use::kParameters, Use::kGradients, Use::kOptimizer, Use::kGathered, Use::kReduce}) {
      EXPECT_EQ(rank.device().pool(use).stats().live_bytes, 0) << to_string(use);
    }
    if (on_gpu) {
      EXPECT_NEAR(engine.shard(kFirst).weights.values<float>()[127], -1, 1e-6);
      EXPECT_EQ(engine.shard(kFirst).grads.values<float>()[127], 2);
    } else {
      EXPECT_TRUE(fails_with([&] { engine.shard(kFirst); }, {"disk", "state dict"}));
    }
  });
}

TEST(HostOffload, TwoJobsShareAFolderAndLeaveNothingInIt) {
  const ScratchFolder folder;
  const auto job = [&](uint64_t seed) {
    run_ranks(2, [&](const Rank& rank) {
      Toy plain(rank, {.engine = {.seed = seed}});
      Toy toy(rank, {.engine = {.seed = seed,
                                .offload = {.to = Offload::kDisk, .folder = folder / "new", .chunk_numel = 128}}});
      plain.train(1, 10);
      toy.train(1, 10);
      EXPECT_TRUE(std::filesystem::is_empty(folder / "new"));
      EXPECT_TRUE(states_identical(toy.state(), plain.state()));
    });
  };
  const std::jthread other(job, 1);
  job(2);
}

TEST(HostOffload, ADiskThatIsTooSmallIsAnErrorOnEveryRank) {
  const ScratchFolder folder;
  std::array<std::string, 2> messages;
  const auto body = [&](const Rank& rank) {
    try {
      Engine engine(rank.backend, rank.communicator, {.offload = {.to = Offload::kDisk, .folder = folder.path()}});
      engine.add_unit({"small", {{"w", {1000}}}});
      engine.add_unit({"huge", {{"v", {int64_t{1} << 50}}}});
    } catch (const Error& error) {
      messages[rank.index()] = error.what();
    }
  };
  run_ranks(2, body);
  for (const std::string& message : messages) {
    EXPECT_TRUE(
        fails_with([&] { throw Error(message); }, {"cannot offload parameters", "no space", folder.path().string()}));
  }
  EXPECT_TRUE(std::filesystem::is_empty(folder.path()));
}

TEST(HostOffload, AWriteThatFailsInTheMiddleOfTrainingEndsEveryRank) {
  const ScratchFolder folder;
  for (const int failing : {70, 90, 110, 130}) {
    std::atomic<int> writes = 0;
    const FileFaults faults(
        [&](std::string_view /*call*/, const std::string& /*path*/) { return ++writes == failing ? ENOSPC : 0; });
    std::array<std::string, 3> messages;
    const auto body = [&](const Rank& rank) {
      try {
        Toy(rank, {.engine = {.offload = {.to = Offload::kDisk, .folder = folder.path()}}}).train(1, 20);
      } catch (const Error& error) {
        messages[rank.index()] = error.what();
        throw;
      }
    };
    EXPECT_TRUE(fails_with([&] { run_ranks(3, body); }, {"cannot write", "No space", folder.path().string()}));
    EXPECT_EQ(std::ranges::count(messages, ""), 0);
    EXPECT_TRUE(std::filesystem::is_empty(folder.path()));
  }
}

TEST(Clipping, CountsEachElementOnceHoweverTheRanksAreGrouped) {
  run_ranks(4, [](const Rank& rank) {
    for (const int shard_size : {1, 2, 4}) {
      for (const Offload offload : kOffloads) {
        Engine engine(rank.backend, rank.communicator,
                      {.alignment = 1, .shard_size = shard_size, .offload = {.to = offload}});
        const std::vector units{engine.add_unit({"a", {{"w", {3}}}})};
        for (const auto& [kind, norm] : {std::pair(Norm::kTwo, 13.0), {Norm::kOne, 19}, {Norm::kMax, 12}}) {
          for (const float scale : {1.0F, 1024.0F}) {
            engine.zero_grad();
            backward(engine, units, {3 * scale, -4 * scale, 12 * scale});
            EXPECT_EQ(read(rank, clip_grad_norm(engine, 1, kind, scale)), norm);
            const std::vector expected{3 / norm, -4 / norm, 12 / norm};
            EXPECT_TRUE(all_close(full_state(engine, Contents::kGradients).at("w"), expected, 1e-6, 0));
          }
        }
      }
    }
  });
}

TEST(Hybrid, StartsFromTheSameBitsAndStaysWithinRounding) {
  std::vector<State> first, last;
  for (const auto& [ranks, shard_size] : {std::pair(1, 0), {2, 0}, {3, 0}, {4, 0}, {4, 2}, {3, 1}}) {
    for (const int64_t cap : {0, 2048}) {
      run_ranks(ranks, [&, size = shard_size](const Rank& rank) {
        Toy toy(rank, {.engine = {.shard_size = size, .bucket_cap_bytes = cap}});
        const State before = toy.state();
        toy.train(1, 3);
        const State after = toy.state();
        if (rank.index() != rank.size() - 1) return;
        first.push_back(before);
        last.push_back(after);
      });
      EXPECT_TRUE(states_identical(first.back(), first.front()));
      EXPECT_TRUE(shard_size == 0 ? states_identical(last.back(), last.front())
                                  : states_close(last.back(), widen(last.front()), 1e-6, 1e-8));
    }
  }
}

TEST(Accumulation, ReducesEachTimeInFlatMemoryOrOnceInWholeBuffers) {
  constexpr int64_t kNumel = 1 << 14;
  constexpr int kUnits = 6;
  for (const bool deferred : {false, true}) {
    for (const int micro_batches : {1, 8}) {
      run_ranks(2, [&](const Rank& rank) {
        Spy spy(rank.communicator, rank.device().space());
        Job job = open_job({rank.backend, spy}, {.sum_gradients = 1});
        Engine& engine = JobAccess::state(job).engine();
        std::vector<UnitId> units;
        for (const char name : std::string("abcdef")) units.push_back(engine.add_unit({{name}, {{{name}, {kNumel}}}}));
        const std::vector gradient(kNumel, static_cast<float>(rank.index() + 1));
        {
          std::optional<NoSync> no_sync;
          if (deferred) no_sync.emplace(job);
          for (int i = 1; i < micro_batches; ++i) backward(engine, units, gradient);
        }
        backward(engine, units, gradient);
        EXPECT_EQ(full_state(engine, Contents::kGradients).at("c"),
                  std::vector(kNumel, 3.0F * static_cast<float>(micro_batches)));
        EXPECT_EQ(spy.take(Operation::kReduceScatter).size(), kUnits * (deferred ? 1 : micro_batches));
        const int whole_buffers = deferred && micro_batches > 1 ? kUnits : 2;
        EXPECT_EQ(rank.device().pool(Use::kReduce).stats().peak_live_bytes, whole_buffers * kNumel * 4);
      });
    }
  }
}

TEST(Accumulation, ADeferredReductionIsCompletedByALaterBackwardOrTheUpdate) {
  run_ranks(4, [](const Rank& rank) {
    for (const Sync sync : {Sync::kShardGroup, Sync::kNone}) {
      Engine engine(rank.backend, rank.communicator, {.gradients = kSum, .shard_size = 2});
      const UnitId a = engine.add_unit({"a", {{"w", {1}}}}), b = engine.add_unit({"b", {{"v", {1}}}});
      Optimizer optimizer(engine, Sgd{.lr = 1});
      const std::vector own{static_cast<float>(1 << rank.index())};
      engine.set_sync(sync);
      backward(engine, {a, b}, own);
      engine.set_sync(Sync::kAll);
      backward(engine, {a}, own);
      engine.set_sync(sync);
      backward(engine, {a}, own);
      optimizer.step();
      EXPECT_EQ(full_state(engine), (State{{"w", {-45}}, {"v", {-15}}}));
    }
  });
}

TEST(BucketCap, SendsSmallGradientsTogetherAndLargeOnesAtOnce) {
  run_ranks(2, [](const Rank& rank) {
    Spy spy(rank.communicator, rank.device().space());
    Engine engine(rank.backend, spy, {.bucket_cap_bytes = 3 * 1024});
    std::vector<UnitId> units;
    for (const char name : std::string("abLcd"))
      units.push_back(engine.add_unit({{name}, {{{name}, {name == 'L' ? 1024 : 256}}}}));
    for (const UnitId unit : units) engine.reduce(unit);
    engine.finish_backward();
    std::vector<std::string> labels;
    for (const Spy::Call& call : spy.take(Operation::kReduceScatter)) labels.push_back(call.label);
    EXPECT_EQ(labels,
              std::vector<std::string>({"unit L at step 1", "unit a + unit b + unit c at step 1", "unit d at step 1"}));
  });
}

TEST(LossScaler, AnOverflowOnOneRankSkipsTheStepOnAll) {
  run_ranks(3, [](const Rank& rank) {
    for (const int32_t offload : {FSDP_OFFLOAD_NONE, FSDP_OFFLOAD_HOST, FSDP_OFFLOAD_DISK}) {
      Job job = open_job(rank, {.offload = offload}), clean = open_job(rank, {.offload = offload});
      for (Job* each : {&job, &clean}) {
        JobAccess::state(*each).engine().add_unit(
            {"a", {{"w", {300}, Init::normal(1)}}, {DType::kFloat16, DType::kFloat16}});
        each->add_optimizer(AdamW());
      }
      LossScaler scaler(job, {.initial = 1024, .growth_interval = 3});
      const auto step = [&](Job& on, float scale, std::optional<float> bad) {
        for (int micro_batch = 1; micro_batch <= 3; ++micro_batch) {
          std::vector gradient(300, scale * static_cast<float>(rank.index() + micro_batch));
          if (bad && rank.index() == 1 && micro_batch == 2) gradient[7] = *bad;
          backward(JobAccess::state(on).engine(), {UnitId{0}}, gradient);
        }
        const float norm = on.step(0, scale);
        on.zero_grad();
        return norm;
      };
      const auto state_of = [](Job& of) {
        State state = as_floats(of.full_state_dict(StateOf::kOptimizer));
        state.merge(weights_of(of));
        return state;
      };

      for (const float bad : {kNoLimit, std::nanf("")}) {
        const float scale = scaler.scale();
        const State before = state_of(job);
        EXPECT_TRUE(scaler.update(step(job, scale, bad)));
        EXPECT_EQ(scaler.scale(), scale / 2);
        if (std::isnan(bad)) {  // Otherwise it is the next step that must notice.
          EXPECT_TRUE(states_identical(state_of(job), before));
        }
        EXPECT_FALSE(scaler.update(step(job, scaler.scale(), {})));
        step(clean, 1, {});
        EXPECT_TRUE(states_identical(state_of(job), state_of(clean)));
      }
      scaler.update(1);
      EXPECT_EQ(scaler.scale(), 256);
      scaler.update(1);
      EXPECT_EQ(scaler.scale(), 512);
    }
  });
}

TEST(LossScaler, GivesUpAtItsMinimumAndNamesTheCulprit) {
  run_ranks(2, [](const Rank& rank) {
    for (const bool loss_is_finite : {true, false}) {
      Job job = open_job(rank);
      Engine& engine = JobAccess::state(job).engine();
      const UnitId sound = engine.add_unit({"a", {{"w", {2}}}}), broken = engine.add_unit({"b", {{"v", {2}}}});
      job.add_optimizer(Sgd{.lr = 1});
      LossScaler scaler(job, {.initial = 8});
      const auto train = [&] {
        for (int step = 1; step < 100; ++step) {
          job.zero_grad();
          backward(engine, {sound}, {scaler.scale(), 0});
          backward(engine, {broken}, {0, step >= 5 ? kNoLimit : 0});
          scaler.update(job.step(0, scaler.scale()), loss_is_finite || step < 5 ? 1 : HUGE_VAL);
        }
      };
      EXPECT_TRUE(fails_with(train, {"step 8", loss_is_finite ? "the gradient of 'v'" : "the loss is"}));
      EXPECT_EQ(full_state(engine), (State{{"w", {-4, 0}}, {"v", {0, 0}}}));
    }
  });
}

}  // namespace
}  // namespace fsdp::test
