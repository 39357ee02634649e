#include <algorithm>
#include <cmath>
#include <csignal>

#include "fsdp/nn/shard.h"
#include "tests/bindings/toy.h"

namespace fsdp::test {
namespace {

constexpr AdamW kAdamW{.lr = 0.01, .beta2 = 0.95, .weight_decay = 0.1};

void train(Toy& toy, int first, int last) {
  for (int step = first; step <= last; ++step) {
    toy.pass(step);
    toy.job.step();
    toy.job.zero_grad();
  }
}

TEST(CInterface, TrainsInGroupsWithAccumulationAndClippingWhereverItsShardsAre) {
  const std::shared_ptr<void> stream = make_stream();
  for (const auto& [offload, shard_size] : {std::pair(FSDP_OFFLOAD_NONE, 0), std::pair(FSDP_OFFLOAD_NONE, 1),
                                            std::pair(FSDP_OFFLOAD_HOST, 0), std::pair(FSDP_OFFLOAD_DISK, 0)}) {
    fsdp_options options = test_options();
    options.offload = offload;
    options.shard_size = shard_size;
    if (shard_size == 0) options.stream = stream.get();
    Toy toy(MPI_COMM_WORLD, options);
    ExactToy exact(toy);
    Sgd sgd{.lr = 0.1, .momentum = 0.9, .weight_decay = 0.01};
    toy.job.add_optimizer(sgd, [](const fsdp_parameter& each) { return each.ndim == 2; });
    toy.job.set_lr(sgd.lr = 0.2);
    toy.job.add_optimizer(kAdamW, [](const fsdp_parameter& /*each*/) { return false; });
    toy.job.add_optimizer(kAdamW);
    for (int step = 0; step < 3; ++step) {
      for (const int batch : {2 * step, 2 * step + 1}) {
        toy.pass(batch);
        exact.pass(batch, size_in());
      }
      const double norm = exact.clip(5);
      EXPECT_NEAR(toy.job.step(5), norm, 1e-6 * norm);
      toy.job.zero_grad();
      exact.step(kMatrix, sgd);
      exact.step(kVector, kAdamW);
      toy.job.set_lr(sgd.lr /= 2, 0);
    }
    exact.expect_weights_of(toy);
    EXPECT_GT(toy.job.peak_bytes(), 0);
  }
}

TEST(CInterface, DefersReductionsDividesDropsAndMeasuresAsItIsTold) {
  Toy toy;
  const auto norm_after = [&](const std::function<void()>& passes) {
    toy.job.zero_grad();
    passes();
    float norm = 0;
    toy.job.check(fsdp_clip_grad_norm(toy.handle(), 0, 1, &norm));
    return norm;
  };
  const auto one_pass = [&] { toy.pass(0); };
  ExactToy exact(toy);
  exact.pass(0, size_in());
  const double plain = exact.clip(1);

  toy.job.check(fsdp_set_sync(toy.handle(), FSDP_SYNC_NONE));
  EXPECT_NEAR(norm_after([&] {
                toy.pass(0);
                DLTensor gradient{};
                int32_t add = 0;
                toy.job.check(fsdp_get_gradient(toy.handle(), kVector, &gradient, &add));
                EXPECT_EQ(add, 1);  // The first pass's gradient is still here, whole.
                toy.job.check(fsdp_finish_pass(toy.handle()));
              }),
              plain, 1e-6 * plain);
  toy.job.check(fsdp_set_sync(toy.handle(), FSDP_SYNC_ALL));

  for (const int32_t unit : toy.units) {
    toy.job.check(fsdp_set_divide_factors(toy.handle(), unit, 2, 2 * static_cast<float>(size_in())));
  }
  EXPECT_NEAR(norm_after(one_pass), plain / 4, 1e-6 * plain);

  toy.job.check(fsdp_set_norm(toy.handle(), FSDP_NORM_MAX));
  const float largest = norm_after([&] {
    toy.pass(0);
    const int32_t dropped = kVector;
    toy.job.check(fsdp_drop_gradients(toy.handle(), &dropped, 1));
  });
  const StateEntry matrix = toy.job.full_gradients().at("matrix");
  EXPECT_EQ(largest, std::abs(std::ranges::max(matrix.values(), {}, [](float x) { return std::abs(x); })));
}

TEST(CInterface, StructuresOfTheFirstReleaseTakeTheDefaultsOfLaterFields) {
  const std::array<int64_t, 1> shape{3};
  const std::array<fsdp_parameter, 2> parameters{{{"w", shape.data(), 1}, {"v", shape.data(), 1}}};
  for (const bool first_release : {true, false}) {
    fsdp_options options = test_options();
    options.alignment = 1;
    fsdp_unit spec{.size = sizeof spec, .name = "a", .parameters = parameters.data(), .count = 2, .unflattened = 1};
    if (first_release) {
      options.size = offsetof(fsdp_options, bucket_cap_bytes);
      spec.size = offsetof(fsdp_unit, unflattened);
    }
    fsdp_job* job = nullptr;
    int32_t unit = 0;
    ASSERT_EQ(fsdp_create(MPI_COMM_WORLD, &options, &job), FSDP_OK);
    EXPECT_EQ(fsdp_add_unit(job, &spec, &unit, nullptr), FSDP_OK);
    const ShardMetadata layout = nn::JobContext(job).job().shard_metadata();
    EXPECT_EQ(layout.shards.size(), first_release ? 1 : 2);
    EXPECT_EQ(layout.shards[0].numel % 128 == 0, first_release);
    EXPECT_EQ(fsdp_destroy(job), FSDP_OK);
  }
}

TEST(CInterface, TheCallersOptimizerUpdatesEachElementOnce) {
  for (const fsdp_offload offload : {FSDP_OFFLOAD_NONE, FSDP_OFFLOAD_HOST}) {
    fsdp_options options = test_options();
    options.offload = offload;
    Toy toy(MPI_COMM_WORLD, options);
    ExactToy exact(toy);
    const auto descend = [](void* data, int32_t parameter, int64_t first, const DLTensor* weights,
                            const DLTensor* gradients) {
      std::vector<float> values = read_floats(*weights);
      const std::vector<float> slopes = read_floats(*gradients);
      EXPECT_LE(first + std::ssize(values), kToyNumels.at(parameter));
      for (size_t i = 0; i < values.size(); ++i) values[i] -= 0.5F * slopes[i];
      write_floats(*weights, values);
      *static_cast<int64_t*>(data) += std::ssize(values);
      return 0;
    };
    for (int step = 0; step < 2; ++step) {
      toy.pass(step);
      exact.pass(step, size_in());
      const double norm = exact.clip(2);
      EXPECT_NEAR(toy.job.clip_grad_norm(2), norm, 1e-6 * norm);
      int64_t updated = 0;
      ASSERT_EQ(fsdp_update_shards(toy.handle(), descend, &updated), FSDP_OK);
      toy.job.zero_grad();
      MPI_Allreduce(MPI_IN_PLACE, &updated, 1, MPI_INT64_T, MPI_SUM, MPI_COMM_WORLD);
      EXPECT_EQ(updated, kToyNumels[kMatrix] + kToyNumels[kVector]);
      for (const int32_t id : {kMatrix, kVector}) exact.step(id, Sgd{.lr = 0.5});
    }
    exact.expect_weights_of(toy);
  }
}

TEST(CInterface, AStepWhoseGradientsOverflowChangesNothing) {
  Toy toy;
  const ExactToy before(toy);
  toy.job.add_optimizer(kAdamW);
  DLTensor gradient{};
  int32_t add = 0;
  toy.job.check(fsdp_get_gradient(toy.handle(), kUnused, &gradient, &add));
  write_floats(gradient, {1, 2, rank_in() == 0 ? HUGE_VALF : 3, 4});
  toy.job.check(fsdp_reduce(toy.handle(), toy.units[1]));
  toy.job.check(fsdp_finish_pass(toy.handle()));
  EXPECT_FALSE(std::isfinite(toy.job.step(0, 1024)));
  before.expect_weights_of(toy);
}

TEST(CInterface, TensorsSayWhereAndWhatTheyAre) {
  Job job(MPI_COMM_WORLD, test_options());
  const std::array<int64_t, 3> shape{2, 1, 3};
  const fsdp_parameter parameter{"w", shape.data(), 3};
  const fsdp_unit spec{sizeof spec, "half", &parameter, 1, FSDP_BF16, FSDP_FP32};
  int32_t unit = 0, add = 0;
  DLDevice device{};
  DLTensor values{}, gradient{};
  job.check(fsdp_add_unit(job.handle(), &spec, &unit, nullptr));
  job.check(fsdp_get_device(job.handle(), &device));
  job.check(fsdp_gather(job.handle(), unit, FSDP_BACKWARD));
  job.check(fsdp_get_parameter(job.handle(), 0, &values));
  job.check(fsdp_get_gradient(job.handle(), 0, &gradient, &add));
  EXPECT_EQ(device.device_type == kDLCUDA, test_options().device.device_type == kDLCUDA);
  for (const DLTensor& tensor : {values, gradient}) {
    EXPECT_EQ(tensor.device.device_type, device.device_type);
    EXPECT_EQ(tensor.device.device_id, test_options().device.device_id);
    EXPECT_TRUE(std::ranges::equal(std::span(tensor.shape, tensor.ndim), shape));
  }
  EXPECT_EQ(std::pair(int{values.dtype.code}, int{values.dtype.bits}), std::pair(int{kDLBfloat}, 16));
  EXPECT_EQ(std::pair(int{gradient.dtype.code}, int{gradient.dtype.bits}), std::pair(int{kDLFloat}, 32));
}

DLTensor add_counts(const Toy& toy) {
  const int64_t extent = 2;
  DLTensor buffer{};
  toy.job.check(fsdp_add_buffer(toy.handle(), "counts", &extent, 1, {kDLFloat, 32, 1}, &buffer));
  return buffer;
}

TEST(CInterface, ACheckpointLoadsOnOtherRanksAndADamagedOneIsPassedOverInTheCallersLog) {
  const SharedFolder folder;
  const std::string extra("place\0in data", 13);
  std::optional<ExactToy> exact;
  {
    Toy toy;
    exact.emplace(toy);
    write_floats(add_counts(toy), {7, 9});
    toy.job.add_optimizer(kAdamW);
    EXPECT_FALSE(toy.job.load(folder / "run/new"));
    for (int step = 1; step <= 3; ++step) {
      train(toy, step, step);
      toy.job.save(folder / "run/new", step, 2, extra);
    }
  }
  EXPECT_FALSE(std::filesystem::exists(folder / "run/new/step-1"));
  MPI_Barrier(MPI_COMM_WORLD);
  if (rank_in() == 0) std::filesystem::resize_file(folder / "run/new/step-3/rank-00000.safetensors", 99);

  MPI_Comm fewer = MPI_COMM_NULL;
  const bool included = rank_in() < std::max(1, size_in() - 1);
  MPI_Comm_split(MPI_COMM_WORLD, included ? 0 : MPI_UNDEFINED, 0, &fewer);
  if (!included) return;
  {
    std::string heard;
    fsdp_options options = test_options();
    options.log_data = &heard;
    options.log = [](void* data, int32_t level, const char* line) {
      if (level == FSDP_LOG_WARNING) *static_cast<std::string*>(data) += line;
    };
    Toy toy(fewer, options);
    const DLTensor counts = add_counts(toy);
    toy.job.add_optimizer(kAdamW);
    const Job::Saved saved = toy.job.load(folder / "run/new").value();
    EXPECT_EQ(saved.step, 2);
    EXPECT_EQ(saved.extra, extra);
    EXPECT_EQ(read_floats(counts), std::vector<float>({7, 9}));
    EXPECT_EQ(heard.find("rank-00000.safetensors") != std::string::npos, rank_in() == 0) << heard;
    train(toy, 3, 4);
    for (int step = 1; step <= 4; ++step) {
      exact->pass(step, size_in(step <= 2 ? MPI_COMM_WORLD : fewer));
      for (const int32_t id : {kMatrix, kVector}) exact->step(id, kAdamW);
    }
    exact->expect_weights_of(toy);
  }
  MPI_Comm_free(&fewer);
}

TEST(CInterface, WeightsAreRankZerosAndSurviveAnExportUnderEitherName) {
  const SharedFolder folder;
  Toy toy;
  toy.job.check(fsdp_add_alias(toy.handle(), kVector, "tied"));
  std::vector<float> values = random_floats(301, rank_in());
  const char* name = "tied";
  const DLTensor tensor = host_tensor(values, std::span(&kToyNumels[kVector], 1));
  toy.job.check(fsdp_set_weights(toy.handle(), &name, rank_in() == 0 ? &tensor : nullptr, 1));
  EXPECT_TRUE(same_bits(toy.weights(kVector), random_floats(301, 0)));
  toy.job.export_weights(folder / "deep/model");

  for (const Path& path : {folder / "deep/model", folder / "deep/model/model.safetensors"}) {
    fsdp_options options = test_options();
    options.seed = 5;
    Toy other(MPI_COMM_WORLD, options);
    EXPECT_NE(other.weights(kMatrix), toy.weights(kMatrix));
    other.job.import_weights(path);
    ExactToy(toy).expect_weights_of(other);
  }
}

std::ptrdiff_t count_entries(const char* folder) {
  return std::distance(std::filesystem::directory_iterator(folder), {});
}

/// What a job could leave behind in its process.
auto traces() {
  MPI_Comm next = MPI_COMM_NULL;
  MPI_Comm_dup(MPI_COMM_SELF, &next);
  const int handle = MPI_Comm_c2f(next);
  MPI_Comm_free(&next);
  std::vector<void (*)(int)> handlers;
  for (int signal = 1; signal < SIGRTMIN; ++signal) {
    struct sigaction action {};
    sigaction(signal, nullptr, &action);
    handlers.push_back(action.sa_handler);
  }
  return std::tuple(handle, handlers, count_entries("/proc/self/fd"), count_entries("/proc/self/task"));
}

TEST(HostCInterface, JobsComeAndGoAndLeaveNothingBehind) {
  const auto run = [] {
    Toy toy, beside;
    toy.job.add_optimizer(kAdamW);
    beside.pass(0);
    train(toy, 1, 1);
    return toy.weights(kVector);
  };
  MPI_Barrier(MPI_COMM_WORLD);
  const auto before = traces();
  const std::vector<float> first = run();
  for (int again = 0; again < 10; ++again) EXPECT_TRUE(same_bits(run(), first));
  EXPECT_EQ(traces(), before);
}

}  // namespace
}  // namespace fsdp::test
