// A LibTorch model's buffers: their precision, their agreement between ranks, and their place in files.
#include "tests/bindings/torch_support.h"

namespace fsdp::test {
namespace {

struct NormedImpl : torch::nn::Module {
  explicit NormedImpl(double momentum = 0.1)
      : first(register_module("first",
                              torch::nn::BatchNorm1d(torch::nn::BatchNorm1dOptions(kFeatures).momentum(momentum)))) {}

  Tensor forward(const Tensor& x) {
    const Tensor images = layer(first(x)).tanh().view({-1, 2, 3, 2});
    return (second(images) + instance(images)).flatten(1);
  }

  torch::nn::BatchNorm1d first;
  torch::nn::Linear layer = register_module("layer", torch::nn::Linear(kFeatures, 12));
  torch::nn::BatchNorm2d second =
      register_module("second", torch::nn::BatchNorm2d(torch::nn::BatchNorm2dOptions(2).affine(false)));
  torch::nn::InstanceNorm2d instance =
      register_module("instance", torch::nn::InstanceNorm2d(torch::nn::InstanceNorm2dOptions(2).affine(true)));
};

TEST_F(Torch, SynchronizedBatchNormsMatchOneProcessOnUnevenAndEmptyBatches) {
  Twins<NormedImpl> twins;
  libtorch::auto_wrap(*twins.sharded, job, libtorch::by_type<torch::nn::BatchNorm1dImpl>(),
                      {.synchronize_batch_norms = true});
  add_sgd(twins);
  for (int step = 0; step < 3; ++step) train(twins, whole_batch(step) * (step + 1) + 3);
  EXPECT_TRUE(same_state(twins));

  // Rank 0 has no samples, unless it is alone, and the others have ever more.
  Job other(MPI_COMM_WORLD, {.threads = 1, .sum_gradients = 1});
  Twins<torch::nn::BatchNorm1dImpl> norms(kFeatures);
  libtorch::fully_shard(*norms.sharded, other, {.synchronize_batch_norms = true});
  const int64_t first = rank_in() * (rank_in() - 1), rows = size_in() == 1 ? 4 : 2 * rank_in();
  const Tensor whole =
      whole_batch(0).narrow(0, 0, std::max(size_in() * (size_in() - 1), size_in() == 1 ? 4 : 0)).requires_grad_();
  const Tensor own = whole.detach().narrow(0, first, rows).requires_grad_();
  norms.plain(whole).exp().sum().backward();
  norms.sharded(own).exp().sum().backward();
  EXPECT_TRUE(own.grad().allclose(whole.grad().narrow(0, first, rows), 1e-4, 1e-5));
  EXPECT_TRUE(torch::tensor(c10::ArrayRef(other.full_gradients().at("weight").values().data(), kFeatures))
                  .allclose(norms.plain->weight.grad(), 1e-4, 1e-5));
  EXPECT_TRUE(same_state(norms));
}

TEST_F(Torch, RanksWithDifferentDataEvaluateOneModelAlsoAfterAResume) {
  const SharedFolder folder;
  const auto evaluate = [](Shardable<NormedImpl>& model) {
    model->eval();
    return model(whole_batch(9)).detach();
  };
  Twins<NormedImpl> twins;
  libtorch::fully_shard(*twins.sharded, job);
  add_sgd(twins);
  const Tensor shifts = torch::arange(size_in()).repeat_interleave(4).unsqueeze(1);
  for (int step = 0; step < 3; ++step) train(twins, whole_batch(step) + shifts);
  EXPECT_TRUE(twins.sharded->first->running_mean.allclose(twins.plain->first->running_mean, 1e-5, 1e-6));
  EXPECT_TRUE(same_on_all_ranks(evaluate(twins.sharded)));

  // Statistics are also gathered without steps, as for a model whose weights were averaged.
  twins.sharded->train();
  twins.sharded(own_part(whole_batch(4) + shifts));
  job.save(folder / "run", 3);
  job.wait_for_save();
  Job other(MPI_COMM_WORLD, kTorchOptions);
  libtorch::fully_shard(*twins.plain, other);
  other.load(folder / "run");
  EXPECT_TRUE(evaluate(twins.plain).equal(evaluate(twins.sharded)));
  EXPECT_TRUE(same_on_all_ranks(evaluate(twins.plain)));
}

TEST_F(Torch, RunningStatisticsStayExactUnderBf16) {
  for (const bool synchronized : {false, true}) {
    Job own(MPI_COMM_WORLD, kTorchOptions);
    Shardable<NormedImpl> model(0.01);
    libtorch::fully_shard(*model, own, {.precision = {DType::kBFloat16}, .synchronize_batch_norms = synchronized});
    const Tensor x = 5 + torch::cat({whole_batch(0), -whole_batch(0)});
    loss_on(model, x).backward();
    const torch::NoGradGuard no_grad;
    for (int step = 1; step < 200; ++step) model(x);
    model->eval();
    EXPECT_EQ(model(x).scalar_type(), torch::kBFloat16);
    // The inputs themselves are rounded to bf16, by up to 1/64.
    EXPECT_NEAR(model->first->running_mean.mean().item<double>(), 5 * (1 - std::pow(0.99, 200)), 1.0 / 64);
  }
}

TEST_F(Torch, AnFp32TableIsExactUnderBf16AndTheLayersAfterItStillRun) {
  struct RotaryImpl : torch::nn::Module {
    Tensor forward(const Tensor& x) {
      cosines = torch::outer(torch::arange(2040, 2048), frequencies).cos();
      const Tensor q = (layer(x) * cosines).unsqueeze(0), v = layer(x).unsqueeze(0);
      return layer(norm(torch::scaled_dot_product_attention(q, q, v) + torch::matmul(q.matmul(q.mT()), v)));
    }
    torch::nn::Linear layer = register_module("layer", torch::nn::Linear(8, 8));
    torch::nn::LayerNorm norm = register_module("norm", torch::nn::LayerNorm(std::vector<int64_t>{8}));
    Tensor frequencies = register_buffer("frequencies", torch::logspace(0, -2, 8)), cosines;
  };
  Twins<RotaryImpl> twins;
  libtorch::fully_shard(*twins.sharded, job, {.precision = {DType::kBFloat16}});
  const Tensor x = torch::eye(8), y = twins.sharded(x);
  EXPECT_EQ(y.scalar_type(), torch::kBFloat16);
  EXPECT_TRUE(y.to(torch::kFloat).allclose(twins.plain(x), 0, 0.05));  // bf16 has 8 bits, over some ten operations.
  EXPECT_TRUE(twins.sharded->cosines.equal(twins.plain->cosines));
  y.sum().backward();

  Job other(MPI_COMM_WORLD, kTorchOptions);
  libtorch::fully_shard(*twins.plain, other,
                        {.precision = {.parameters = DType::kBFloat16, .buffers = DType::kBFloat16}});
  EXPECT_EQ(twins.plain->frequencies.scalar_type(), torch::kBFloat16);
}

struct MaskedImpl : torch::nn::Module {
  Tensor forward(const Tensor& x) { return layer(x).masked_fill(mask, 0); }

  torch::nn::Linear layer = register_module("layer", torch::nn::Linear(kFeatures, 3));
  Tensor mask = register_buffer("mask", torch::zeros({3}, torch::kBool));
  Tensor ages = register_buffer("ages", torch::zeros({3}, torch::kUInt8));
  Tensor bias = register_buffer("bias", torch::zeros({3}));
  Tensor turns = register_buffer("turns", torch::ones({3}, torch::kComplexFloat));
};

TEST_F(Torch, BuffersOfAnyTypeComeBackAsTheyWereChanged) {
  const SharedFolder folder;
  Shardable<MaskedImpl> model;
  libtorch::fully_shard(*model, job);
  model->mask[1] = true;
  model->ages.data().add_(200);
  model->turns.mul_(c10::complex<double>(0, 1));
  model->bias.set_data(torch::full({3}, -INFINITY));
  job.save(folder / "run", 0);
  job.export_weights(folder / "model");
  job.wait_for_save();
  for (const bool imports : {false, true}) {
    Job other(MPI_COMM_WORLD, kTorchOptions);
    Shardable<MaskedImpl> loaded;
    libtorch::fully_shard(*loaded, other);
    imports ? static_cast<void>(other.import_weights(folder / "model")) : static_cast<void>(other.load(folder / "run"));
    for (const auto& each : model->named_buffers())
      EXPECT_TRUE(loaded->named_buffers()[each.key()].equal(*each)) << each.key();
  }
  model->bias.set_data(torch::zeros({4}));
  EXPECT_TRUE(refused([&] { job.save(folder / "run", 1); }, {"'bias' has changed its shape"}));
}

TEST_F(Torch, ASummonKeepsOrDiscardsRankZerosEditsToBuffersToo) {
  Shardable<NormedImpl> model;
  libtorch::fully_shard(*model, job);
  for (const bool writeback : {false, true}) {
    {
      const auto whole = libtorch::summon_full_params(*model, {writeback});
      if (rank_in() == 0) model->first->running_mean.fill_(3);
    }
    EXPECT_EQ(model->first->running_mean[0].item<float>(), writeback ? 3 : 0);
  }
}

TEST_F(Torch, OtherBuffersBecomeRankZerosUnlessEachRankKeepsItsOwn) {
  for (const bool synchronized : {true, false}) {
    Job own(MPI_COMM_WORLD, kTorchOptions);
    Shardable<MaskedImpl> model;
    libtorch::fully_shard(*model, own, {.synchronize_buffers = synchronized});
    own.add_optimizer(Sgd{});
    model->ages.fill_(rank_in() + 1);
    own.step();
    EXPECT_EQ(model->ages[2].item<int>(), synchronized ? 1 : rank_in() + 1);
  }
}

}  // namespace
}  // namespace fsdp::test
