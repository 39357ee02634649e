// What a C trainer brings of its own: an optimizer with state, kernels that add, an initialiser, and foreign weights.
#include <cmath>
#include <map>

#include "io/safetensors.h"
#include "tests/bindings/toy.h"

namespace fsdp::test {
namespace {

constexpr Sgd kMomentum{.lr = 0.1, .momentum = 0.9};

/// Adds SGD with momentum, whose callback counts the steps that it hears of.
void add_momentum(const Toy& toy, int64_t& last_step) {
  const auto update = [](void* data, const fsdp_range* range) {
    std::vector<float> weights = read_floats(range->weights), velocity = read_floats(range->state[0]);
    const std::vector<float> slopes = read_floats(range->gradients);
    EXPECT_LE(range->first + std::ssize(weights), kToyNumels.at(range->parameter));
    for (size_t i = 0; i < weights.size(); ++i) {
      velocity[i] = static_cast<float>(kMomentum.momentum) * velocity[i] + slopes[i];
      weights[i] -= static_cast<float>(range->lr) * velocity[i];
    }
    write_floats(range->weights, weights);
    write_floats(range->state[0], velocity);
    *static_cast<int64_t*>(data) = range->step;
    return 0;
  };
  const char* name = "velocity";
  const fsdp_optimizer optimizer{sizeof optimizer, "Momentum", &name, 1, kMomentum.lr, update, &last_step};
  int32_t group = -1;
  toy.job.check(fsdp_add_optimizer(toy.handle(), nullptr, 0, &optimizer, &group));
  EXPECT_EQ(group, 0);
}

TEST(CInterface, TheStateOfTheCallersOptimizerIsSavedAndResharded) {
  const SharedFolder folder;
  std::optional<ExactToy> exact;
  for (const bool resumes : {false, true}) {
    fsdp_options options = test_options();
    options.shard_size = resumes ? 1 : 0;
    options.offload = resumes ? FSDP_OFFLOAD_DISK : FSDP_OFFLOAD_NONE;
    Toy toy(MPI_COMM_WORLD, options);
    if (!resumes) exact.emplace(toy);
    int64_t last_step = 0;
    add_momentum(toy, last_step);
    const int first = static_cast<int>(toy.job.load(folder / "run").value_or(Job::Saved()).step);
    for (int step = first; step < first + 2; ++step) {
      toy.pass(step);
      exact->pass(step, size_in());
      const double norm = exact->clip(2);
      EXPECT_NEAR(toy.job.step(2), norm, 1e-6 * norm);
      toy.job.zero_grad();
      for (const int32_t id : {kMatrix, kVector}) exact->step(id, kMomentum);
    }
    exact->expect_weights_of(toy);
    EXPECT_EQ(toy.job.all_reduce(static_cast<double>(last_step), Reduction::kMax), first + 2);
    EXPECT_TRUE(toy.job.sharded_state_dict(StateOf::kOptimizer).contains("vector/Momentum/velocity"));
    toy.job.save(folder / "run", first + 2);
    toy.job.wait_for_save();
  }
}

TEST(CInterface, AGradientStartsAsZerosForKernelsThatOnlyAdd) {
  Toy toy;
  for (int batch = 0; batch < 3; ++batch) {
    toy.pass(batch);  // It leaves its values in the memory that the next gradient gets.
    toy.job.zero_grad();
    DLTensor gradient{};
    int32_t ignored = 0;
    toy.job.check(fsdp_get_gradient(toy.handle(), kVector, &gradient, batch == 0 ? nullptr : &ignored));
    EXPECT_EQ(read_floats(gradient), std::vector<float>(kToyNumels[kVector]));
    toy.job.zero_grad();
  }
}

TEST(CInterface, RanksFillTheirOwnRangesAndSummonTheWhole) {
  const Toy toy;
  const auto count_up = [](void* data, int32_t /*parameter*/, int64_t first, const DLTensor* values) {
    for (int64_t i = 0; i < values->shape[0]; ++i) static_cast<float*>(values->data)[i] = static_cast<float>(first + i);
    *static_cast<int64_t*>(data) += values->shape[0];
    return 0;
  };
  int64_t filled = 0;
  const int32_t parameter = kVector;
  toy.job.check(fsdp_fill_weights(toy.handle(), &parameter, 1, count_up, &filled));
  MPI_Allreduce(MPI_IN_PLACE, &filled, 1, MPI_INT64_T, MPI_SUM, MPI_COMM_WORLD);
  EXPECT_EQ(filled, kToyNumels[kVector]);

  for (const int32_t write_back : {0, 1}) {
    DLTensor whole{};
    toy.job.check(fsdp_summon(toy.handle(), &toy.units[1], 1));
    EXPECT_EQ(fsdp_get_parameter(toy.handle(), kMatrix, &whole), FSDP_ERROR);
    toy.job.check(fsdp_get_parameter(toy.handle(), kVector, &whole));
    std::vector<float> values = read_floats(whole);
    EXPECT_EQ(values.back(), 300);
    values.back() = -1;
    write_floats(whole, values);
    toy.job.check(fsdp_end_summon(toy.handle(), write_back));
  }
  EXPECT_EQ(fsdp_end_summon(toy.handle(), 0), FSDP_ERROR);
  EXPECT_EQ(toy.weights(kVector).back(), -1);
}

TEST(CInterface, TheCallersTensorsAreGatheredAndBroadcast) {
  const Toy toy;
  const auto buffer = [&](const char* name, int64_t numel) {
    DLTensor tensor{};
    toy.job.check(fsdp_add_buffer(toy.handle(), name, &numel, 1, {kDLFloat, 32, 1}, &tensor));
    return tensor;
  };
  const DLTensor own = buffer("own", 2), all = buffer("all", 2 * size_in());
  EXPECT_EQ(fsdp_all_gather(toy.handle(), &own, &all, "moments"), size_in() == 1 ? FSDP_OK : FSDP_ERROR);
  write_floats(own, {static_cast<float>(rank_in()), 7});
  toy.job.check(fsdp_all_gather(toy.handle(), &all, &own, "moments"));
  EXPECT_EQ(read_floats(all)[2 * size_in() - 2], size_in() - 1);
  toy.job.check(fsdp_broadcast(toy.handle(), &own, "moments"));
  EXPECT_EQ(read_floats(own), std::vector<float>({0, 7}));
}

TEST(CInterface, AParameterIsUnfrozenAndAnotherFrozen) {
  Toy toy;
  toy.job.add_optimizer(Sgd{.lr = 1, .momentum = 0.5});
  toy.job.step();
  const std::vector<float> before = toy.weights(kFrozen);
  toy.job.check(fsdp_set_frozen(toy.handle(), kFrozen, 0));
  toy.job.check(fsdp_set_frozen(toy.handle(), kMatrix, 1));
  DLTensor gradient{};
  EXPECT_EQ(fsdp_get_gradient(toy.handle(), kMatrix, &gradient, nullptr), FSDP_ERROR);
  toy.job.check(fsdp_get_gradient(toy.handle(), kFrozen, &gradient, nullptr));
  write_floats(gradient, {2, 0});
  EXPECT_EQ(fsdp_set_frozen(toy.handle(), kFrozen, 1), FSDP_ERROR);
  toy.job.check(fsdp_reduce(toy.handle(), toy.units[0]));
  toy.job.check(fsdp_finish_pass(toy.handle()));
  toy.job.step();
  EXPECT_TRUE(all_close(toy.weights(kFrozen), std::vector<double>{before[0] - 2, before[1]}, 0, 1e-6));
}

TEST(HostCInterface, ALenientImportRenamesTakesWhatFitsAndReportsTheRest) {
  const SharedFolder folder;
  const Path file = folder / "foreign.safetensors";
  if (rank_in() == 0) {
    const std::vector<TensorInfo> tensors{{"model.matrix", DType::kFloat32, {5, 3}},
                                          {"model.vector", DType::kFloat32, {7}},
                                          {"model.fixed", DType::kFloat32, {2}},
                                          {"pooler", DType::kFloat32, {1}},
                                          {"model.mask", DType::kBool, {2}}};
    SafetensorsWriter writer(file, tensors, {});
    for (const TensorInfo& each : tensors) {
      std::vector<float> twos(each.shape.numel(), 2);
      std::array<uint8_t, 2> mask{0, 1};
      writer.append(each.name,
                    each.dtype == DType::kBool ? Tensor::borrow(mask.data(), 2, DType::kBool) : Tensor::borrow(twos));
    }
    writer.commit();
  }
  MPI_Barrier(MPI_COMM_WORLD);
  Toy toy;
  DLTensor mask{};
  toy.job.check(fsdp_add_buffer(toy.handle(), "mask", &kToyNumels[kFrozen], 1, {kDLInt, 32, 1}, &mask));
  const std::vector<float> vector = toy.weights(kVector);
  EXPECT_TRUE(
      fails_with([&] { toy.job.import_weights(file); }, {"no weights for 'matrix'", "strip_prefix of 'model.'"}));
  EXPECT_TRUE(fails_with([&] { toy.job.import_weights(file, {Strictness::kLenient}); }, {"at all", "strip_prefix"}));
  EXPECT_TRUE(fails_with([&] { toy.job.import_weights(file, {.strip_prefix = "model."}); },
                         {"another shape for 'vector'", "lenient"}));

  std::map<std::string, int32_t> misfits;
  const fsdp_import_options options{
      .size = sizeof options,
      .strip_prefix = "model.",
      .rename = [](void* /*data*/,
                   const char* stored) { return std::string_view(stored) == "fixed" ? "frozen" : stored; },
      .report = [](void* data, int32_t misfit,
                   const char* name) { (*static_cast<decltype(misfits)*>(data))[name] = misfit; },
      .data = &misfits,
      .lenient = 1};
  toy.job.check(fsdp_import_with(toy.handle(), file.c_str(), &options));
  EXPECT_EQ(misfits,
            (decltype(misfits){{"unused", FSDP_MISSING}, {"pooler", FSDP_UNEXPECTED}, {"vector", FSDP_OTHER_SHAPE}}));
  EXPECT_EQ(toy.weights(kMatrix), std::vector<float>(15, 2));
  EXPECT_EQ(toy.weights(kFrozen), std::vector<float>(2, 2));
  EXPECT_EQ(toy.weights(kVector), vector);
  EXPECT_EQ(static_cast<int32_t*>(mask.data)[1], 1);
}

}  // namespace
}  // namespace fsdp::test
