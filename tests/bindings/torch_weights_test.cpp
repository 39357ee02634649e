// A LibTorch model's whole weights: summoning them, averaging them, and starting without them.
#include "tests/bindings/torch_support.h"

namespace fsdp::test {
namespace {

TEST_F(Torch, ASummonedModelIsSavedLoadedClonedAndEvaluatedByOneRank) {
  const SharedFolder folder;
  const std::string file = folder / "model.pt";
  Twins twins;
  libtorch::fully_shard(*twins.sharded, job, {.precision = {DType::kBFloat16}});
  Shardable<MlpImpl> other;
  if (rank_in() == 0) {
    torch::save(other, file);
    const std::string before = file_contents(file);
    EXPECT_TRUE(refused([&] { torch::save(twins.sharded, file); }, {"torch::save", "inside summon_full_params"}));
    EXPECT_TRUE(refused([&] { torch::load(twins.sharded, file); }, {"torch::load", "inside summon_full_params"}));
    EXPECT_EQ(file_contents(file), before);
  }
  {
    const auto whole = libtorch::summon_full_params(*twins.sharded);
    if (rank_in() == 0) {
      const Tensor x = whole_batch(0);
      EXPECT_TRUE(twins.sharded(x).equal(twins.plain(x)));
      EXPECT_TRUE(refused([&] { twins.sharded(x).sum().backward(); }, {"cannot be trained"}));
      const auto copy = twins.sharded->body->clone();
      EXPECT_TRUE(copy->as<Shardable<torch::nn::LinearImpl>>()->weight.equal(twins.plain->body->weight));
      torch::save(twins.sharded, file + ".summoned");
      torch::load(twins.sharded, file);
      torch::load(other, file + ".summoned");
      EXPECT_TRUE(same_state(*other, *twins.plain, 0));
    }
  }
  MPI_Barrier(MPI_COMM_WORLD);
  torch::load(twins.plain, file);
  EXPECT_TRUE(same_state(twins, 0));
  twins.plain->to(torch::kBFloat16);
  EXPECT_TRUE(twins.sharded(whole_batch(1)).equal(twins.plain(whole_batch(1).to(torch::kBFloat16))));
}

TEST_F(Torch, SummonedEditsLastUnlessTheyAreToBeDiscarded) {
  Twins twins;
  libtorch::fully_shard(*twins.sharded, job);
  add_sgd(twins);
  const auto clamp = [](Shardable<MlpImpl>& model, double bound) {
    const torch::NoGradGuard no_grad;
    for (const Tensor& parameter : model->body->parameters()) parameter.clamp_(-bound, bound);
  };
  Tensor view;
  for (int step = 0; step < 2; ++step) {
    train(twins, whole_batch(step));
    const auto whole = libtorch::summon_full_params(*twins.sharded->body);
    for (Shardable<MlpImpl>* model : {&twins.sharded, &twins.plain}) clamp(*model, 0.05);
    view = twins.sharded->body->weight.detach();
    EXPECT_TRUE(refused([&] { twins.sharded(whole_batch(0)); }, {"'stem.", "Summon the whole model"}));
  }
  EXPECT_TRUE(refused([&] { view.sum(); }, {"'body.weight'", "had ended"}));
  {
    const auto whole = libtorch::summon_full_params(*twins.sharded, {.writeback = false});
    clamp(twins.sharded, 0);
  }
  const auto fail_inside = [&] {
    const auto whole = libtorch::summon_full_params(*twins.sharded);
    clamp(twins.sharded, 0);
    job.step();
  };
  EXPECT_TRUE(refused(fail_inside, {"summoned"}));
  EXPECT_TRUE(same_state(twins));
}

TEST_F(Torch, AnEmaTakesThePlaceOfTheWeights) {
  Twins twins;
  Shardable<MlpImpl> averaged;
  libtorch::fully_shard(*twins.sharded, job);
  add_sgd(twins);
  Ema ema(job, 0.75);
  for (int step = 0; step < 4; ++step) {
    train(twins, whole_batch(step));
    ema.update();
    for (const auto& each : twins.plain->named_parameters()) {
      averaged->named_parameters()[each.key()].data().lerp_(each->data(), step == 0 ? 1 : 0.25);
    }
    const UseEma scope(ema);
    EXPECT_TRUE(twins.sharded(whole_batch(9)).allclose(averaged(whole_batch(9)), 1e-5, 1e-6));
    EXPECT_TRUE(same_state(*twins.sharded, *averaged));
  }
  EXPECT_TRUE(same_state(twins));
}

/// Its large tensors are initialised in the usual ways. The two tables have more than one block of random numbers.
struct WideImpl : torch::nn::Module {
  static constexpr int64_t kWide = 300, kRows = 1001;

  WideImpl() {
    const torch::NoGradGuard no_grad;
    torch::nn::init::normal_(layer->weight, 1, 0.5).clamp_(0, 2);
    copy = register_module("copy", std::dynamic_pointer_cast<torch::nn::LinearImpl>(plain->clone()));
  }

  Tensor forward(const Tensor& tokens) {
    return copy(plain(layer(padded(tokens) * gain[0]))).matmul(table.t()) + mask[1][0];
  }

  Tensor table = register_parameter("table", torch::randn({kRows, kWide}) * 0.02);
  Tensor gain = register_parameter("gain", torch::ones({kWide, kWide}) / 4);
  torch::nn::Embedding padded =
      register_module("padded", torch::nn::Embedding(torch::nn::EmbeddingOptions(kRows, kWide).padding_idx(2)));
  torch::nn::Linear layer = register_module("layer", torch::nn::Linear(kWide, kWide));
  torch::nn::Linear plain = register_module("plain", torch::nn::Linear(kWide, kWide)), copy{nullptr};
  Tensor mask = register_buffer("mask", torch::ones({kWide, kWide}).tril());
};

bool has_memory(const Tensor& tensor) {
  return tensor.storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get() != nullptr;
}

TEST_F(Torch, AModelBuiltWithoutMemoryStartsAsItsConstructorSays) {
  const auto build = [](uint64_t seed) {
    torch::manual_seed(seed);
    return libtorch::without_memory([] { return Shardable<WideImpl>(); });
  };
  Shardable<WideImpl> model = build(rank_in()), whole = build(0);
  for (const Tensor& tensor :
       {model->table, model->gain, model->layer->weight, model->plain->weight, model->copy->weight}) {
    EXPECT_FALSE(has_memory(tensor));
  }
  EXPECT_TRUE(refused([&] { model->table.data_ptr(); }, {"without_memory"}));
  libtorch::auto_wrap(*model, job, libtorch::by_size(1));
  EXPECT_TRUE(same_state(*model, *whole, 0));  // Reading has given the twin its memory, on this rank alone.
  EXPECT_TRUE(model(torch::arange(4)).allclose(whole(torch::arange(4))));

  // Each bound is some five standard errors.
  EXPECT_NEAR(whole->table.std().item<double>(), 0.02, 1.5e-4);
  EXPECT_NEAR(whole->layer->weight.mean().item<double>(), 1, 0.01);
  EXPECT_NEAR(whole->plain->weight.std().item<double>(), 1 / std::sqrt(3.0 * WideImpl::kWide), 3e-4);
  EXPECT_EQ(whole->layer->weight.max().item<double>(), 2);
  EXPECT_FALSE(whole->table.view(-1).narrow(0, 0, 9).equal(whole->table.view(-1).narrow(0, 1 << 18, 9)));
  EXPECT_FALSE(whole->table.equal(build(1)->table));
  EXPECT_TRUE(whole->copy->weight.equal(whole->plain->weight));
  EXPECT_TRUE(whole->gain.eq(0.25).all().item<bool>());
  EXPECT_EQ(whole->padded->weight.any(1).sum().item<int64_t>(), WideImpl::kRows - 1);
  EXPECT_TRUE(whole->mask.equal(torch::ones_like(whole->mask).tril()));
}

TEST_F(Torch, AModelBuiltWithoutMemoryIsFilledFromSafetensors) {
  const SharedFolder folder;
  Twins<WideImpl> twins;
  libtorch::fully_shard(*twins.sharded, job);
  job.export_weights(folder / "model");

  Job other(MPI_COMM_WORLD, {.threads = 1, .offload = FSDP_OFFLOAD_DISK});
  Shardable<WideImpl> model = libtorch::without_memory([] { return Shardable<WideImpl>(); });
  libtorch::fully_shard(*model, other);
  other.import_weights(folder / "model");
  EXPECT_TRUE(same_state(*model, *twins.plain, 0));
}

}  // namespace
}  // namespace fsdp::test
