#include <fmt/core.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <set>

#include "runtime/hash.h"
#include "sharding/checkpoint/checkpoint_writer.h"
#include "tests/sharding/file_faults.h"
#include "tests/sharding/toy.h"

namespace fsdp::test {
namespace {

namespace fs = std::filesystem;

using Units = ToyOptions::Units;
using Steps = std::vector<int64_t>;

class Checkpoints : public testing::Test {
 protected:
  /// Trains to each step in turn, and saves there.
  void save(int ranks, const std::vector<int>& steps, const ToyOptions& options = {}, int64_t keep = 0) {
    run_ranks(ranks, [&](const Rank& rank) {
      Toy toy(rank, options);
      CheckpointWriter writer(toy.engine, series, {.keep = keep});
      int done = 0;
      for (const int step : steps) {
        toy.train(std::exchange(done, step) + 1, step);
        writer.save(step, &toy.optimizer, {{"note", std::string("bytes\0\xff", 7)}, {"none", ""}});
      }
      writer.wait();
    });
  }

  static State trained(int steps, const ToyOptions& options = {}) {
    State state;
    run_ranks(1, [&](const Rank& rank) {
      Toy toy(rank, options);
      toy.train(1, steps);
      state = toy.state();
    });
    return state;
  }

  /// The step and the state that resuming gives.
  std::pair<int64_t, State> resume(int ranks, const ToyOptions& options = {.engine = {.seed = 5}}) {
    std::pair<int64_t, State> result;
    run_ranks(ranks, [&](const Rank& rank) {
      Toy toy(rank, options);
      const Checkpoint checkpoint = series.open_newest(toy.engine.host()).value();
      checkpoint.load(toy.engine, &toy.optimizer);
      const State state = toy.state();
      if (rank.index() == rank.size() - 1) result = {checkpoint.step(), state};
    });
    return result;
  }

  std::set<std::string> entries() const {
    std::set<std::string> names;
    for (const auto& entry : fs::directory_iterator(series.folder())) names.insert(entry.path().filename());
    return names;
  }

  ScratchFolder folder;
  CheckpointSeries series{folder / "checkpoints"};
};

using HostCheckpoints = Checkpoints;

TEST_F(Checkpoints, ARunGoesOnWithOtherRanksAndUnitsToTheSameBits) {
  const State expected = trained(9);
  save(4, {3});
  for (const auto& [ranks, units] : {std::pair(3, Units::kOne), {1, Units::kUnflattened}}) {
    run_ranks(ranks, [&, own_units = units](const Rank& rank) {
      Toy toy(rank, {.engine = {.seed = 5}, .units = own_units});
      const Checkpoint checkpoint = series.open_newest(toy.engine.host()).value();
      checkpoint.load(toy.engine, &toy.optimizer);
      const auto done = static_cast<int>(checkpoint.step());
      EXPECT_EQ(toy.engine.step(), done + 1);
      toy.train(done + 1, done + 3);
      CheckpointWriter writer(toy.engine, series);
      writer.save(done + 3, &toy.optimizer);
      writer.wait();
    });
  }
  EXPECT_TRUE(states_identical(resume(2).second, expected));
  EXPECT_EQ(Checkpoint(series.committed(3)).extra(),
            (ExtraState{{"note", std::string("bytes\0\xff", 7)}, {"none", ""}}));
}

TEST_F(Checkpoints, LoadUnderAnyOffloadPrecisionAndShardSize) {
  const ToyOptions on_disk{.engine = {.shard_size = 2, .offload = {.to = Offload::kDisk, .chunk_numel = 128}}};
  save(4, {2}, on_disk);
  const State expected = trained(2, {.engine = {.offload = {.to = Offload::kHost}}});
  EXPECT_EQ(Checkpoint(series.committed(2)).manifest().parts.size(), 2);
  for (const Offload offload : {Offload::kNone, Offload::kHost, Offload::kDisk}) {
    const ToyOptions other{.engine = {.seed = 5,
                                      .alignment = 1,
                                      .shard_size = offload == Offload::kHost ? 1 : 0,
                                      .offload = {.to = offload}},
                           .precision = {DType::kFloat16, DType::kBFloat16}};
    EXPECT_TRUE(states_identical(resume(3, other).second, expected));
  }
}

TEST_F(Checkpoints, ExportWholeWeightsWithNoRanks) {
  save(3, {2});
  write_weights(*Checkpoint(series.committed(2)).model(), folder.path(), {});
  const SafetensorsReader file(folder / kWeightsFile);
  EXPECT_EQ(file.tensors().size(), 8 + 2);
  EXPECT_EQ(file.tensors().at("table").shape, Shape({37, 29}));
  EXPECT_EQ(file.tensors().at("count").dtype, DType::kInt64);
  const State expected = trained(2);
  for (const auto& [name, tensor] : file.tensors()) {
    if (tensor.dtype != DType::kFloat32) continue;
    std::vector<float> values(tensor.shape.numel());
    file.read(name, 0, Tensor::borrow(values));
    EXPECT_TRUE(same_bits(values, expected.at(name))) << name;
  }
}

TEST_F(Checkpoints, ACheckpointOfAnotherOptimizerIsRefusedWholeOrLoadedLeniently) {
  save(2, {1});
  run_ranks(2, [&](const Rank& rank) {
    Toy toy(rank, {.rule = Sgd{.momentum = 0.9}});
    const State before = toy.state();
    const Checkpoint checkpoint(series.committed(1), toy.engine.host());
    EXPECT_TRUE(
        fails_with([&] { checkpoint.load(toy.engine, &toy.optimizer); }, {"step-1", "lacks 'table/momentum_buffer'"}));
    EXPECT_TRUE(states_identical(toy.state(), before));
    EXPECT_EQ(checkpoint.load(toy.engine, &toy.optimizer, Strictness::kLenient).unexpected.size(), 2 * 7);
    EXPECT_NE(toy.state().at("table"), before.at("table"));
    EXPECT_TRUE(checkpoint.load(toy.engine, nullptr).missing.empty());
  });
}

TEST_F(Checkpoints, SavingAndLoadingAtStepZeroOrWithGradientsPendingChangesNoUpdate) {
  const State expected = trained(2);
  run_ranks(2, [&](const Rank& rank) {
    Toy toy(rank);
    CheckpointWriter writer(toy.engine, series);
    const auto save_and_load = [&](int step) {
      writer.save(step, &toy.optimizer);
      writer.wait();
      Checkpoint(series.committed(step), toy.engine.host()).load(toy.engine, &toy.optimizer);
    };
    save_and_load(0);
    toy.step(1);
    toy.backward(2);
    save_and_load(1);
    toy.optimizer.step(20);
    EXPECT_TRUE(states_identical(toy.state(), expected));
    const Lease lease = toy.engine.acquire(toy.units[0], Phase::kForward);
    EXPECT_TRUE(fails_with([&] { writer.save(2, &toy.optimizer); }, {"cannot save", "leased"}));
  });
}

TEST_F(Checkpoints, ABackgroundSaveHoldsTheStateAtItsCall) {
  for (const Offload offload : {Offload::kNone, Offload::kHost, Offload::kDisk}) {
    const ToyOptions options{.engine = {.offload = {.to = offload}}};
    std::atomic<bool> trained_on = false;
    {
      const FileFaults held_up([&](std::string_view /*call*/, const std::string& path) {
        if (path.find("saving-2") != std::string::npos) trained_on.wait(false);
        return 0;
      });
      run_ranks(2, [&](const Rank& rank) {
        Toy toy(rank, options);
        toy.train(1, 2);
        CheckpointWriter writer(toy.engine, series, {.snapshot_limit_bytes = 1 << 20});
        writer.save(2, &toy.optimizer);
        toy.train(3, 5);
        toy.state();
        trained_on = true;
        trained_on.notify_all();
        writer.wait();
      });
    }
    const std::string manifest = file_contents(series.committed(2) / kManifestFile);
    run_ranks(2, [&](const Rank& rank) {
      Toy toy(rank, options);
      toy.train(1, 2);
      CheckpointWriter writer(toy.engine, series, {.snapshot_limit_bytes = rank.index() << 20});  // Rank 0 streams.
      writer.save(2, &toy.optimizer);
      writer.wait();
    });
    EXPECT_EQ(file_contents(series.committed(2) / kManifestFile), manifest);  // It has the other files' checksums.
  }
}

TEST_F(HostCheckpoints, OldCheckpointsArePrunedAndOtherFilesLeftAlone) {
  folder.write("checkpoints/step-007/mine", "");
  folder.write("checkpoints/saving-1/stale", "");
  save(2, {1, 2, 9, 10}, {}, 2);
  EXPECT_EQ(entries(), (std::set<std::string>{"step-007", "step-9", "step-10"}));
  EXPECT_EQ(resume(1).first, 10);
  series.clear();
  run_ranks(2, [&](const Rank& rank) { EXPECT_FALSE(series.open_newest(rank.communicator)); });
}

TEST_F(HostCheckpoints, AnOldCheckpointStaysIfItCannotBeRemovedOrTheNewOneIsNotDurable) {
  save(2, {1});
  {
    const FileFaults faults([](std::string_view call, const std::string& path) {
      return call == "sync" && path.ends_with("checkpoints") ? EIO : 0;
    });
    EXPECT_TRUE(fails_with([&] { save(2, {2}, {}, 1); }, {"step 2", "Input/output"}));
    EXPECT_EQ(series.steps().front(), 1);
  }
  const FileFaults faults(
      [](std::string_view /*call*/, const std::string& path) { return path.ends_with("removing-1") ? EACCES : 0; });
  save(2, {3}, {}, 1);
  EXPECT_EQ(series.steps(), (Steps{1, 3}));
}

TEST_F(HostCheckpoints, AMisnamedCopyOrADanglingLinkDoesNotRollARunBack) {
  save(2, {1, 2});
  fs::copy(series.committed(1), series.committed(999));
  EXPECT_EQ(resume(2).first, 2);
  fs::remove_all(series.folder());
  fs::create_symlink(folder / "unmounted", series.folder());
  EXPECT_TRUE(fails_with([&] { resume(2); }, {"cannot list", "checkpoints"}));
}

TEST_F(HostCheckpoints, AFailureOnOneRankIsTheSameErrorOnAllAndLosesNothing) {
  save(3, {1});
  for (const std::string_view failing : {"write", "sync", "rename"}) {
    const FileFaults faults([&](std::string_view call, const std::string& path) {
      const bool fails =
          call == failing && path.find("rank-00001") != std::string::npos && path.find("saving-2") != std::string::npos;
      return fails ? ENOSPC : 0;
    });
    run_ranks(3, [&](const Rank& rank) {
      Toy toy(rank);
      CheckpointWriter writer(toy.engine, series, {.keep = 1});
      writer.save(2, &toy.optimizer);
      EXPECT_TRUE(fails_with([&] { writer.wait(); }, {"step 2", "on rank 1", "No space"}));
      toy.step(1);  // The job may go on.
    });
    EXPECT_EQ(entries(), std::set<std::string>{"step-1"});
  }
  EXPECT_TRUE(states_identical(resume(2).second, trained(1)));
}

TEST_F(HostCheckpoints, DyingAtAnyWriteSyncOrRenameLeavesTheWholeOldStateOrTheWholeNew) {
  const ToyOptions newer{.engine = {.seed = 1}};
  const State old_state = trained(1);
  save(2, {1});
  fs::rename(series.folder(), folder / "start");
  for (const int step : {1, 2}) {  // Over the same name, and beside it.
    const State new_state = trained(step, newer);
    for (const bool can_exchange : {true, false}) {
      int old_outcomes = 0;
      bool killed = true;
      for (int fatal = 1; killed; ++fatal) {
        SCOPED_TRACE(testing::Message() << "call " << fatal << " of saving step " << step);
        fs::remove_all(series.folder());
        fs::copy(folder / "start", series.folder(), fs::copy_options::recursive);
        const pid_t child = fork();
        if (child == 0) {
          std::atomic<int> calls = 0;
          const FileFaults faults([&](std::string_view call, const std::string& /*path*/) {
            if (++calls == fatal) _exit(1);
            return call == "exchange" && !can_exchange ? EINVAL : 0;
          });
          save(2, {step}, newer, 1);
          _exit(0);
        }
        int status = 0;
        waitpid(child, &status, 0);
        ASSERT_TRUE(WIFEXITED(status));
        killed = WEXITSTATUS(status) != 0;
        const State state = resume(1).second;
        for (const int64_t each : series.steps()) EXPECT_NO_THROW(Checkpoint(series.committed(each)));
        const bool is_old = killed && states_identical(state, old_state);
        EXPECT_TRUE(is_old || states_identical(state, new_state));
        old_outcomes += is_old ? 1 : 0;
      }
      EXPECT_GT(old_outcomes, 20);
      EXPECT_EQ(entries(), std::set{"step-" + std::to_string(step)});
    }
  }
}

TEST_F(HostCheckpoints, DamageIsNamedOnEveryRankAndResumingFallsBack) {
  const auto flip = [](const Path& path, double where) {
    std::string bytes = file_contents(path);
    bytes[static_cast<size_t>(static_cast<double>(bytes.size() - 1) * where)] ^= 1;
    write_file(path, bytes);
  };
  const std::vector<std::pair<std::string, std::function<void(const Path&)>>> damages{
      {part_name(1), [&](const Path& path) { flip(path, 1); }},
      {part_name(0), [&](const Path& path) { flip(path, 0.01); }},
      {part_name(2), [](const Path& path) { fs::resize_file(path, fs::file_size(path) - 4); }},
      {part_name(2), [](const Path& path) { fs::remove(path); }},
      {part_name(1), [&](const Path& path) { write_file(path, file_contents(series.committed(1) / part_name(1))); }},
      {kManifestFile, [&](const Path& path) { flip(path, 0.5); }},
      {kManifestFile, [](const Path& path) { fs::resize_file(path, 100); }},
      {kManifestFile, [](const Path& path) { fs::remove(path); }}};
  const State expected = trained(1);
  for (const auto& damage : damages) {
    fs::remove_all(series.folder());
    save(3, {1, 2});
    const Path path = series.committed(2) / damage.first;
    damage.second(path);
    run_ranks(2, [&](const Rank& rank) {
      EXPECT_TRUE(fails_with([&] { Checkpoint(series.committed(2), rank.communicator); }, {path.string()}));
    });
    EXPECT_TRUE(states_identical(resume(2).second, expected));
    EXPECT_EQ(entries(), (std::set<std::string>{"step-1", "damaged-step-2"}));
  }
  flip(series.committed(1) / part_name(2), 0.9);
  EXPECT_TRUE(fails_with([&] { resume(2); }, {"no checkpoint", "is sound", "step-1/rank-00002.safetensors"}));
  EXPECT_EQ(series.steps(), Steps{1});
}

TEST_F(HostCheckpoints, NoChangeToAByteOfTheManifestGoesUnnoticed) {
  save(2, {1});
  const std::string text = file_contents(series.committed(1) / kManifestFile);
  for (size_t at = 0; at < text.size(); at += at < 400 ? 1 : 7) {
    std::string changed = text;
    changed[at] ^= 1;
    EXPECT_THROW(Manifest::parse(changed, "it"), DamagedCheckpoint) << "byte " << at;
  }
}

TEST(HostManifest, AManifestThatContradictsItselfIsRefusedWhateverItsChecksum) {
  const Manifest sound{.parts = {{}, {}}, .arrays = {{{"model/w"}, {5}, DType::kFloat32, {{0, 3}, {1, 2}}}}};
  EXPECT_EQ(Manifest::parse(sound.text(), "it").text(), sound.text());
  const std::vector<std::pair<std::function<void(Manifest::Array&)>, std::string_view>> faults{
      {[](auto& array) { array.shape = {int64_t{1} << 50}; }, "do not cover"},
      {[](auto& array) { array.ranges[1].numel = 3; }, "out of range"},
      {[](auto& array) { array.ranges[1].part = 2; }, "out of range"},
      {[](auto& array) { array.ranges[1].part = 0; }, "out of order"},
      {[](auto& array) { array.dtype = DType::kBool; }, "unknown dtype"},
      {[](auto& array) { array.names.clear(); }, "no name"},
      {[](auto& array) { array.names.emplace_back("model/w"); }, "twice"}};
  for (const auto& fault : faults) {
    Manifest faulty = sound;
    fault.first(faulty.arrays[0]);
    EXPECT_TRUE(fails_with([&] { Manifest::parse(faulty.text(), "it"); }, {"it is damaged", fault.second}));
  }
}

TEST_F(HostCheckpoints, ALaterVersionIsRefusedAndNotTakenForDamage) {
  save(1, {1});
  const std::string body = R"({"format":"fsdp.cpp checkpoint","version":2})";
  folder.write("checkpoints/step-2/manifest.json",
               fmt::format(R"({{"checksum":"{:016x}",{})", checksum(std::as_bytes(std::span(body))), body.substr(1)));
  EXPECT_TRUE(fails_with([&] { resume(2); }, {"format version 2", "later one"}));
  EXPECT_EQ(series.steps(), (Steps{1, 2}));
}

/// These files follow the documented format, and are never written again: every release must open them.
TEST(HostFormats, Version1StillLoads) {
  run_ranks(3, [](const Rank& rank) {
    Engine engine(rank.backend, rank.communicator);
    engine.add_unit(
        {.name = "all", .parameters = {{"w", {2, 3}, {}, true, {"tied"}}}, .buffers = {{"count", {}, DType::kInt64}}});
    Optimizer optimizer(engine, AdamW());
    const Checkpoint checkpoint(FSDP_STORED "/version-1/step-7", engine.host());
    checkpoint.load(engine, &optimizer);
    EXPECT_EQ(checkpoint.extra(), (ExtraState{{"note", "kept"}}));
    EXPECT_EQ(as_floats(full_state_dict(engine)),
              (State{{"w", {1, 2, 3, 4, 5, 6}}, {"tied", {1, 2, 3, 4, 5, 6}}, {"count", {42}}}));
    EXPECT_EQ(
        as_floats(full_state_dict(optimizer, GatherTo::kAllRanks)),
        (State{{"w/step", {7}}, {"w/exp_avg", {-1, -2, -3, -4, -5, -6}}, {"w/exp_avg_sq", {10, 20, 30, 40, 50, 60}}}));
  });
}

}  // namespace
}  // namespace fsdp::test
