#include <cmath>

#include "tests/bindings/toy.h"

namespace fsdp::test {
namespace {

class HostMisuse : public testing::Test {
 protected:
  /// After all its mistakes, the job must still train.
  void TearDown() override {
    toy.job.zero_grad();
    exact.expect_weights_of(toy);
    toy.pass(0);
    exact.pass(0, size_in());
    const double norm = exact.clip(1);
    EXPECT_NEAR(toy.job.clip_grad_norm(1), norm, 1e-6 * norm);
    EXPECT_STREQ(fsdp_error(job), "");
  }

  testing::AssertionResult refused(fsdp_status status, const std::vector<std::string_view>& parts) const {
    if (status != FSDP_ERROR) return testing::AssertionFailure() << "status " << status;
    return fails_with([&] { throw Error(fsdp_error(job)); }, parts);
  }

  Toy toy;
  ExactToy exact{toy};
  fsdp_job* job = toy.handle();
  DLTensor tensor{};
  int32_t number = 0;
  int64_t step = 0;
};

TEST_F(HostMisuse, NullIsRefused) {
  EXPECT_EQ(fsdp_create(MPI_COMM_WORLD, nullptr, nullptr), FSDP_ERROR);
  EXPECT_EQ(fsdp_destroy(nullptr), FSDP_OK);
  EXPECT_EQ(fsdp_abort(nullptr, nullptr), FSDP_ERROR);
  EXPECT_EQ(fsdp_zero_grad(nullptr), FSDP_ERROR);
  EXPECT_TRUE(std::string_view(fsdp_error(nullptr)).starts_with("the job is null"));

  const fsdp_parameter nameless{}, shapeless{"w", nullptr, 2};
  const auto add = [&](const fsdp_unit& unit) { return fsdp_add_unit(job, &unit, &number, nullptr); };
  const std::vector<std::function<fsdp_status()>> calls{
      [&] { return fsdp_get_device(job, nullptr); },
      [&] { return fsdp_get_peak_bytes(job, nullptr); },
      [&] { return fsdp_add_unit(job, nullptr, &number, nullptr); },
      [&] { return add({sizeof(fsdp_unit)}); },
      [&] {
        return add({sizeof(fsdp_unit), "c", nullptr, 1});
      },
      [&] {
        return add({sizeof(fsdp_unit), "c", &nameless, 1});
      },
      [&] {
        return add({sizeof(fsdp_unit), "c", &shapeless, 1});
      },
      [&] { return fsdp_add_alias(job, 0, nullptr); },
      [&] {
        return fsdp_add_buffer(job, "b", &step, 1, {kDLFloat, 32, 1}, nullptr);
      },
      [&] { return fsdp_count_parameters(job, nullptr); },
      [&] { return fsdp_describe_parameter(job, 0, nullptr); },
      [&] { return fsdp_get_gradient(job, 0, nullptr, &number); },
      [&] { return fsdp_add_optimizer(job, nullptr, 0, nullptr, nullptr); },
      [&] { return fsdp_fill_weights(job, nullptr, 0, nullptr, nullptr); },
      [&] { return fsdp_import_with(job, "x", nullptr); },
      [&] { return fsdp_broadcast(job, nullptr, "x"); },
      [&] { return fsdp_add_sgd(job, nullptr, 2, 1, 0, 0); },
      [&] { return fsdp_update_shards(job, nullptr, nullptr); },
      [&] { return fsdp_set_weights(job, nullptr, &tensor, 1); },
      [&] { return fsdp_set_weights(job, kToyNames.data(), nullptr, 1); },
      [&] { return fsdp_get_weights(job, nullptr, nullptr); },
      [&] { return fsdp_save(job, nullptr, 1, 0, nullptr, 0); },
      [&] { return fsdp_save(job, "x", 1, 0, nullptr, 3); },
      [&] { return fsdp_load(job, nullptr, &step, nullptr, nullptr); },
      [&] { return fsdp_load(job, "x", nullptr, nullptr, nullptr); },
      [&] { return fsdp_export(job, nullptr, FSDP_FP32); },
      [&] { return fsdp_import(job, nullptr); }};
  for (const auto& call : calls) EXPECT_TRUE(refused(call(), {"is null"})) << "call " << &call - calls.data();
}

TEST_F(HostMisuse, CallsOutOfOrderAreRefused) {
  EXPECT_TRUE(refused(fsdp_get_parameter(job, kVector, &tensor), {"'vector' is not gathered", "unit b"}));
  EXPECT_TRUE(refused(fsdp_release(job, toy.units[0]), {"unit a", "fsdp_gather first"}));
  EXPECT_TRUE(refused(fsdp_step(job, 0, 1, nullptr), {"no optimizer"}));
  toy.job.add_optimizer(Sgd{.lr = 0}, [](const fsdp_parameter& each) { return each.ndim == 2; });
  const fsdp_unit late{sizeof late, "late"};
  EXPECT_TRUE(refused(fsdp_add_unit(job, &late, &number, nullptr), {"unit late", "after the optimizer"}));

  toy.job.check(fsdp_gather(job, toy.units[0], FSDP_BACKWARD));
  EXPECT_TRUE(refused(fsdp_step(job, 0, 1, nullptr), {"unit a"}));
  EXPECT_TRUE(refused(fsdp_get_weights(job, "matrix", nullptr), {"unit a"}));
  toy.job.check(fsdp_get_gradient(job, kMatrix, &tensor, &number));
  toy.job.check(fsdp_release(job, toy.units[0]));
  EXPECT_TRUE(refused(fsdp_finish_pass(job), {"unit a", "not reduced"}));
  EXPECT_TRUE(refused(fsdp_clip_grad_norm(job, 1, 1, nullptr), {"during backward"}));

  toy.job.zero_grad();
  toy.job.add_optimizer(Sgd{.lr = 0});
  toy.job.step();
  EXPECT_TRUE(refused(fsdp_add_sgd(job, nullptr, 0, 1, 0, 0), {"after a step or a load"}));
  toy.pass(1);
  const auto meddle = [](void* data, int32_t, int64_t, const DLTensor*, const DLTensor*) {
    EXPECT_EQ(fsdp_zero_grad(static_cast<fsdp_job*>(data)), FSDP_ERROR);
    return 0;
  };
  EXPECT_EQ(fsdp_update_shards(job, meddle, job), FSDP_OK);
}

TEST_F(HostMisuse, ValuesOutOfRangeAreRefused) {
  EXPECT_TRUE(refused(fsdp_gather(job, -1, FSDP_FORWARD), {"no unit -1"}));
  EXPECT_TRUE(refused(fsdp_reduce(job, 2), {"no unit 2"}));
  EXPECT_TRUE(refused(fsdp_gather(job, 0, 3), {"the phase is 3"}));
  EXPECT_TRUE(refused(fsdp_get_parameter(job, 4, &tensor), {"no parameter 4"}));
  EXPECT_TRUE(refused(fsdp_get_gradient(job, kFrozen, &tensor, &number), {"'frozen' is frozen"}));
  EXPECT_TRUE(refused(fsdp_add_alias(job, kMatrix, "vector"), {"named 'vector'"}));
  EXPECT_TRUE(refused(fsdp_add_buffer(job, "b", &step, 1, {kDLFloat, 64, 1}, &tensor), {"'b'", "64 bits"}));
  EXPECT_TRUE(refused(fsdp_clip_grad_norm(job, NAN, 1, nullptr), {"max_norm"}));
  EXPECT_TRUE(refused(fsdp_export(job, "x", 3), {"the dtype is 3"}));

  const std::array<int32_t, 3> listed{kMatrix, kMatrix, 9};
  EXPECT_TRUE(refused(fsdp_add_adamw(job, nullptr, 0, 1, 1, 0.9, 1e-8, 0), {"beta1"}));
  EXPECT_TRUE(refused(fsdp_add_sgd(job, listed.data(), 2, 1, 0, 0), {"'matrix' is listed twice"}));
  EXPECT_TRUE(refused(fsdp_add_sgd(job, &listed[2], 1, 1, 0, 0), {"no parameter 9"}));
  toy.job.add_optimizer(Sgd{});
  EXPECT_TRUE(refused(fsdp_set_lr(job, 1, 1), {"no group 1"}));

  const auto add = [&](std::vector<int64_t> shape, size_t size = sizeof(fsdp_unit)) {
    const Job fresh(MPI_COMM_WORLD, test_options());
    const fsdp_parameter parameter{"w", shape.data(), static_cast<int32_t>(shape.size())};
    const fsdp_unit unit{size, "c", &parameter, 1};
    fresh.check(fsdp_add_unit(fresh.handle(), &unit, &number, nullptr));
  };
  EXPECT_TRUE(fails_with([&] { add({2, -1}); }, {"'w'", "-1"}));
  EXPECT_TRUE(fails_with([&] { add(std::vector<int64_t>(9, 1)); }, {"'w' has 9 dimensions"}));
  EXPECT_TRUE(fails_with([&] { add({1}, 0); }, {"sizeof(fsdp_unit)"}));
}

TEST_F(HostMisuse, TensorsThatDoNotFitAreRefusedOnAllRanks) {
  std::vector<float> values(15);
  const std::array<int64_t, 2> right{5, 3}, wrong{3, 5};
  std::array<int64_t, 2> by_columns{1, 5};
  const auto set = [&](const char* name) { return fsdp_set_weights(job, &name, &tensor, 1); };
  tensor = host_tensor(values, wrong);
  EXPECT_TRUE(refused(set("matrix"), {"'matrix'", "[5, 3]", "[3, 5]"}));
  EXPECT_TRUE(refused(fsdp_get_weights(job, "matrix", rank_in() == 0 ? &tensor : nullptr), {"[5, 3]", "[3, 5]"}));
  tensor = host_tensor(values, right);
  EXPECT_TRUE(refused(set("other"), {"named 'other'"}));
  tensor.strides = by_columns.data();
  EXPECT_TRUE(refused(set("matrix"), {"not dense"}));
  tensor.strides = nullptr;
  tensor.dtype = {kDLInt, 32, 1};
  EXPECT_TRUE(refused(set("matrix"), {"'matrix'", "int32"}));
  tensor.device = {kDLCUDA, 0};
  EXPECT_TRUE(refused(set("matrix"), {"not in host memory"}));
}

TEST_F(HostMisuse, FilesThatCannotBeUsedAreRefusedOnAllRanks) {
  const SharedFolder folder;
  EXPECT_TRUE(refused(fsdp_import(job, (folder / "absent").c_str()), {"absent"}));
  {
    Toy spoiled;
    std::vector<float> values(301, 1e5);
    values.back() = NAN;
    const DLTensor vector = host_tensor(values, std::span(&kToyNumels[kVector], 1));
    spoiled.job.check(fsdp_set_weights(spoiled.handle(), &kToyNames[kVector], &vector, 1));
    EXPECT_TRUE(
        fails_with([&] { spoiled.job.export_weights(folder / "nan", DType::kFloat16); }, {"too large for fp16"}));
    spoiled.job.export_weights(folder / "nan");
  }
  EXPECT_TRUE(refused(fsdp_import(job, (folder / "nan").c_str()), {"'vector'"}));
  const Path in_a_file = folder / "nan/model.safetensors/x";
  EXPECT_TRUE(refused(fsdp_export(job, in_a_file.c_str(), FSDP_FP32), {"model.safetensors/x"}));
  toy.job.save(in_a_file, 1);
  EXPECT_TRUE(refused(fsdp_wait_for_save(job), {"model.safetensors/x"}));
}

TEST_F(HostMisuse, AFolderNeverLoadsOtherThanWhatWasMeant) {
  const SharedFolder folder;
  for (const int64_t number_saved : {5, 20}) toy.job.save(folder / "run/checkpoints", number_saved);
  EXPECT_TRUE(fails_with([&] { toy.job.save(folder / "run/checkpoints", 10); }, {"step 10", "has step 20"}));
  EXPECT_EQ(toy.job.load(folder / "run/checkpoints/step-5").value().step, 5);
  EXPECT_TRUE(fails_with([&] { toy.job.load(folder / "run"); }, {"Give", "run/checkpoints"}));
  toy.job.export_weights(folder / "model");
  EXPECT_TRUE(fails_with([&] { toy.job.load(folder / "model"); }, {"fsdp_import"}));
}

TEST(HostFailure, RanksThatUpdateDifferentlyAreRefusedAndRanksThatDivergeEndTheJob) {
  if (size_in() == 1) return;
  Toy toy;
  toy.job.add_optimizer(Sgd{.lr = rank_in() == 1 ? 0.5 : 0.25});
  EXPECT_TRUE(fails_with([&] { toy.job.step(); }, {"the update", "SGD(0.25", "SGD(0.5"}));
  fsdp_gather(toy.handle(), toy.units[rank_in() == 0 ? 0 : 1], FSDP_FORWARD);
  const fsdp_status status = fsdp_zero_grad(toy.handle());
  EXPECT_TRUE(status == FSDP_JOB_FAILED || status == FSDP_PEER_ERROR) << fsdp_error(toy.handle());
}

TEST(HostFailure, OptionsThatOneRankGetsWrongFailOnAll) {
  const auto with = [](const std::function<void(fsdp_options&)>& change) {
    return [change] {
      fsdp_options options = test_options();
      if (rank_in() == size_in() - 1) change(options);
      const Job job(MPI_COMM_WORLD, options);
    };
  };
  EXPECT_TRUE(fails_with(with([](auto& options) { options.device = {kDLROCM, 0}; }), {"kDLCPU"}));
  EXPECT_TRUE(fails_with(with([](auto& options) { options.stream = &options; }), {"a stream was given"}));
  EXPECT_TRUE(fails_with(with([](auto& options) { options.offload = 3; }), {"offload is 3"}));
  EXPECT_TRUE(fails_with([] { const Job job(MPI_COMM_NULL); }, {"communicator is null"}));
}

TEST(HostFailure, OptionsOfALaterReleaseAreTakenOnlyIfTheirNewFieldsAreZero) {
  for (const int64_t novelty : {0, 1}) {
    struct {
      fsdp_options known;
      int64_t added;
    } options{test_options(), novelty};
    options.known.size = sizeof options;
    fsdp_job* job = nullptr;
    EXPECT_EQ(fsdp_create(MPI_COMM_WORLD, &options.known, &job), novelty == 0 ? FSDP_OK : FSDP_ERROR);
    EXPECT_EQ(fsdp_zero_grad(job), novelty == 0 ? FSDP_OK : FSDP_ERROR);
    EXPECT_EQ(fsdp_destroy(job), FSDP_OK);
  }
}

TEST(HostFailure, ARankThatLeavesTellsTheOthersWhyAndMpiStaysUsable) {
  const auto expect_on_others = [](const std::function<void(Toy&)>& leave, std::string_view reason) {
    const auto run = [&] {
      Toy toy;
      MPI_Barrier(MPI_COMM_WORLD);
      rank_in() == 0 ? leave(toy) : toy.pass(0);
    };
    try {
      run();
      EXPECT_EQ(rank_in(), 0);
    } catch (const PeerError& error) {
      EXPECT_TRUE(fails_with([&] { throw error; }, {"rank 0", reason}));
    } catch (const std::domain_error&) {
      EXPECT_EQ(rank_in(), 0);
    }
  };
  expect_on_others([](Toy& toy) { fsdp_abort(toy.handle(), "the data ran dry"); }, "the data ran dry");
  expect_on_others([](Toy& toy) { fsdp_release(toy.handle(), 0); }, "released more often");
  expect_on_others([](Toy& /*toy*/) { throw std::domain_error("its own"); }, "gave up");
  int ranks = 1;
  MPI_Allreduce(MPI_IN_PLACE, &ranks, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
  EXPECT_EQ(ranks, size_in());
}

TEST(Failure, RunningOutOfMemoryEndsTheJob) {
  const Job job(MPI_COMM_WORLD, test_options());
  const int64_t extent = int64_t{1} << 50;
  const fsdp_parameter parameter{"w", &extent, 1};
  const fsdp_unit spec{sizeof spec, "huge", &parameter, 1};
  int32_t unit = 0;
  const fsdp_status status = fsdp_add_unit(job.handle(), &spec, &unit, nullptr);
  EXPECT_TRUE(status == FSDP_OUT_OF_MEMORY || status == FSDP_PEER_ERROR) << fsdp_error(job.handle());
  EXPECT_NE(fsdp_zero_grad(job.handle()), FSDP_OK);
}

}  // namespace
}  // namespace fsdp::test
