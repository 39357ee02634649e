#include "fsdp/nn.h"
#include "tests/bindings/torch_support.h"

namespace fsdp::test {
namespace {

constexpr int64_t kWidth = 6;

/// Takes and returns containers, and returns a view of a parameter.
struct BranchImpl : torch::nn::Module {
  std::tuple<Tensor, std::vector<Tensor>> forward(const std::map<std::string, Tensor>& inputs,
                                                  std::optional<Tensor> more) {
    const Tensor x = more ? inputs.at("x") + *more : inputs.at("x");
    return {layer(x).tanh(), {shift.t()[0], x.detach()}};
  }

  torch::nn::Linear layer = register_module("layer", torch::nn::Linear(kWidth, kWidth));
  Tensor shift = register_parameter("shift", torch::randn({kWidth, 2}));
  Tensor unused = register_parameter("unused", torch::randn({3}));
};

struct NetImpl : torch::nn::Module {
  NetImpl() {
    for (const Tensor& parameter : frozen->parameters()) parameter.set_requires_grad(false);
    attention->linear1->weight.set_requires_grad(false);
    head->weight.set_data(table->weight);
    for (int i = 0; i < 2; ++i) list->push_back(Shardable<torch::nn::LinearImpl>(kWidth, kWidth));
    sequence->push_back(frozen);
    sequence->push_back(list->ptr<libtorch::ShardableImpl<torch::nn::LinearImpl>>(0));
  }

  Tensor forward(const Tensor& tokens) {
    Tensor x = sequence->forward(table(tokens) * scale).masked_fill(mask, 0);
    x = attention->forward(attention(x), {}, {});
    for (const auto& layer : *list) x = layer->as<Shardable<torch::nn::LinearImpl>>()->forward(x).relu_() + x;
    const auto [y, extras] = branch(std::map<std::string, Tensor>{{"x", x}}, x);
    return head(norm(y.flatten(0, 1)) + extras[0]);
  }

  Shardable<torch::nn::EmbeddingImpl> table = register_module("table", Shardable<torch::nn::EmbeddingImpl>(7, kWidth));
  Shardable<torch::nn::LinearImpl> frozen{kWidth, kWidth};
  torch::nn::Sequential sequence = register_module("sequence", torch::nn::Sequential());
  Shardable<torch::nn::TransformerEncoderLayerImpl> attention = register_module(
      "attention", Shardable<torch::nn::TransformerEncoderLayerImpl>(
                       torch::nn::TransformerEncoderLayerOptions(kWidth, 2).dim_feedforward(5).dropout(0)));
  torch::nn::ModuleList list = register_module("list", torch::nn::ModuleList());
  Shardable<BranchImpl> branch = register_module("branch", Shardable<BranchImpl>());
  torch::nn::BatchNorm1d norm =
      register_module("norm", torch::nn::BatchNorm1d(torch::nn::BatchNorm1dOptions(kWidth).eps(0.1)));
  Shardable<torch::nn::LinearImpl> head = register_module("head", Shardable<torch::nn::LinearImpl>(kWidth, 7));
  Tensor scale = register_buffer("scale", torch::linspace(0.5, 1, kWidth));
  Tensor mask = register_buffer("mask", torch::arange(kWidth) == 2);
};
using Net = Shardable<NetImpl>;

Net make_net(uint64_t seed = 0) {
  torch::manual_seed(seed);
  return {};
}

Tensor loss_of(Net& net, int batch, int rank) {
  torch::manual_seed(100 * batch + rank + 1);
  const Tensor tokens = torch::randint(7, {3 + rank, 2, 2}, torch::kLong);
  return torch::cross_entropy_loss(net(tokens.select(2, 0)).to(torch::kFloat), tokens.select(2, 1).flatten());
}

Tensor weights_of(Job& job, const std::string& name, c10::IntArrayRef shape) {
  Tensor values = torch::empty(shape);
  const DLTensor tensor{values.data_ptr(),
                        {kDLCPU, 0},
                        static_cast<int>(shape.size()),
                        {kDLFloat, 32, 1},
                        const_cast<int64_t*>(shape.data())};
  job.check(fsdp_get_weights(job.handle(), name.c_str(), &tensor));
  return values;
}

constexpr Sgd kSgd{.lr = 0.1, .momentum = 0.9, .weight_decay = 0.01};

TEST_F(Torch, TrainsLikeOneProcessInFp64) {
  Net net = make_net(rank_in()), exact = make_net();
  exact->to(torch::kDouble);
  exact->mask.set_data(exact->mask.to(torch::kBool));
  exact->norm->num_batches_tracked.set_data(exact->norm->num_batches_tracked.to(torch::kLong));
  exact->head->weight = exact->table->weight;
  torch::optim::SGD optimizer(exact->parameters(), torch::optim::SGDOptions(0.1).momentum(0.9).weight_decay(0.01));
  libtorch::fully_shard(*net, job);
  job.add_optimizer(kSgd);
  // A module that is in the tree twice lists its parameters twice.
  std::vector<Tensor>& listed = optimizer.param_groups().front().params();
  std::erase_if(listed, [&](const Tensor& each) {
    return std::ranges::any_of(exact->sequence[1]->parameters(),
                               [&](const Tensor& twice) { return twice.is_same(each); });
  });
  for (const Tensor& once : exact->sequence[1]->parameters()) listed.push_back(once);

  for (int step = 0; step < 3; ++step) {
    for (const int batch : {2 * step, 2 * step + 1}) {
      const Tensor loss = loss_of(net, batch, rank_in());
      loss.backward();
      for (int rank = 0; rank < size_in(); ++rank) {
        const Tensor expected = loss_of(exact, batch, rank);
        (expected / size_in()).backward();
        if (rank == rank_in()) {
          EXPECT_NEAR(loss.item<float>(), expected.item<float>(), 1e-5 * expected.item<float>());
        }
      }
    }
    const double norm = torch::nn::utils::clip_grad_norm_(listed, 1);
    EXPECT_NEAR(job.step(1), norm, 1e-5 * norm);
    job.zero_grad();
    optimizer.step();
    optimizer.zero_grad();
    const torch::NoGradGuard evaluating;
    EXPECT_FALSE(loss_of(net, 9, rank_in()).requires_grad());
  }
  for (const auto& each : exact->named_parameters()) {
    const Tensor expected = each.key() == "head.weight" ? exact->table->weight : each.value();
    EXPECT_TRUE(weights_of(job, each.key(), expected.sizes()).allclose(expected.to(torch::kFloat), 1e-4, 1e-5))
        << each.key();
  }
  for (const Tensor& parameter : net->parameters()) EXPECT_FALSE(parameter.grad().defined());
}

TEST_F(Torch, ComputesInBf16AndReducesInEitherType) {
  Net net = make_net(), half = make_net();
  half->to(torch::kBFloat16);
  half->mask.set_data(half->mask.to(torch::kBool));
  half->norm->num_batches_tracked.set_data(half->norm->num_batches_tracked.to(torch::kLong));
  const Precision precision{.parameters = DType::kBFloat16, .buffers = DType::kBFloat16};
  libtorch::fully_shard(*net, job, {.precision = precision}, [](const std::string& path, auto& options) {
    if (path == "branch") options.precision.reduce = DType::kBFloat16;
  });
  job.add_optimizer(Sgd{.lr = 1});
  const Tensor before = weights_of(job, "branch.layer.weight", {kWidth, kWidth});
  const Tensor loss = loss_of(net, 0, 0), expected = loss_of(half, 0, 0);
  EXPECT_EQ(loss.item<float>(), expected.item<float>());
  loss.backward();
  expected.backward();
  job.step();
  const Tensor gradient = before - weights_of(job, "branch.layer.weight", {kWidth, kWidth});
  EXPECT_TRUE(gradient.allclose(half->branch->layer->weight.grad().to(torch::kFloat), 1e-5, 1e-6));
}

TEST_F(Torch, ResumesWithTheSameBitsAndExportsUnderTheModulesNames) {
  const SharedFolder folder;
  const auto train = [](Net& net, Job& own, int step) {
    loss_of(net, step, 0).backward();
    own.step();
    own.zero_grad();
  };
  Net net = make_net(), resumed = make_net(1);
  libtorch::fully_shard(*net, job);
  job.add_optimizer(AdamW{});
  train(net, job, 1);
  job.save(folder / "run", 1);
  train(net, job, 2);
  job.wait_for_save();
  {
    Job other(MPI_COMM_WORLD, {.threads = 1});
    libtorch::fully_shard(*resumed, other);
    other.add_optimizer(AdamW{});
    EXPECT_EQ(other.load(folder / "run").value().step, 1);
    train(resumed, other, 2);
    EXPECT_TRUE(weights_of(other, "head.weight", {7, kWidth}).equal(weights_of(job, "table.weight", {7, kWidth})));
  }
  EXPECT_TRUE(resumed->norm->running_var.equal(net->norm->running_var));
  EXPECT_EQ(resumed->norm->num_batches_tracked.item<int64_t>(), 2);
  EXPECT_TRUE(fails_with([&] { loss_of(resumed, 0, 0); }, {"after its job had ended"}));

  job.export_weights(folder / "model");
  const std::string file = file_contents(folder / "model/model.safetensors");
  for (const std::string name :
       {"table.weight", "attention.self_attn.in_proj_bias", "list.1.bias", "norm.running_var", "mask"}) {
    EXPECT_NE(file.find('"' + name + '"'), std::string::npos) << name;
  }
}

TEST_F(Torch, OnlyTheUnitsInUseHaveMemory) {
  using Layer = Shardable<torch::nn::LinearImpl>;
  struct StackImpl : torch::nn::Module {
    Tensor forward(const Tensor& x) { return layers->forward(x); }
    torch::nn::Sequential layers = register_module("layers", torch::nn::Sequential());
  };
  constexpr int64_t kLayers = 24, kSide = 512, kLayerBytes = kSide * kSide * 4;
  Shardable<StackImpl> stack;
  for (int i = 0; i < kLayers; ++i) stack->layers->push_back(Layer(kSide, kSide));
  const Tensor weight = stack->parameters().front();
  const c10::weak_intrusive_ptr<c10::StorageImpl> original = weight.storage().getWeakStorageImpl();
  libtorch::fully_shard(*stack, job);
  EXPECT_TRUE(original.expired());

  stack(torch::ones({1, kSide})).sum().backward();
  EXPECT_LT(job.peak_bytes(), 2 * kLayers * kLayerBytes / size_in() + 12 * kLayerBytes);  // Shards, gradients, buffers.
  EXPECT_EQ(weight.sizes(), c10::IntArrayRef({kSide, kSide}));
  const auto use = [&] { torch::zeros({kSide, kSide}).add_(weight.detach().t()); };
  EXPECT_TRUE(fails_with(use, {"'layers.0.weight' is sharded", "outside a call"}));
  EXPECT_TRUE(refused([&] { weight.data_ptr(); }, {"'layers.0.weight' is sharded", "outside a call"}));
  weight.set_data(torch::zeros({kSide, kSide}));
  EXPECT_TRUE(fails_with([&] { stack(torch::ones({1, kSide})); }, {"'layers.0.weight' was added or replaced"}));
}

TEST_F(Torch, WritesToArgumentsReachTheCallerAndWritesToParametersAreRefused) {
  struct ExpertImpl : torch::nn::Module {
    Tensor forward(Tensor& x, Tensor& penalty, std::vector<Tensor>& cache) {
      if (cache.size() > 1) weight.detach().zero_();
      penalty += (weight * weight).sum();
      return cache.emplace_back(x * weight).detach();
    }
    Tensor weight = register_parameter("weight", torch::full({1}, 3.0));
  };
  Shardable<ExpertImpl> expert;
  libtorch::fully_shard(*expert, job, {.precision = {DType::kBFloat16}});
  job.add_optimizer(Sgd{});
  Tensor x = torch::full({1}, 2.0), penalty = torch::zeros({});
  std::vector<Tensor> cache;
  expert(x, penalty, cache);
  EXPECT_EQ(x.scalar_type(), torch::kFloat);
  EXPECT_EQ(penalty.item<float>(), 9);
  (penalty + cache.at(0).sum()).backward();
  EXPECT_EQ(job.step(), 2 * 3 + 2);

  cache.resize(2);
  EXPECT_TRUE(fails_with([&] { expert(x, penalty, cache); }, {"'weight' is sharded", "zero_", "buffer"}));
}

TEST_F(Torch, RefusesWhatItCannotShardAndSurvivesAFailedCall) {
  EXPECT_TRUE(fails_with([&] { libtorch::fully_shard(*torch::nn::Linear(2, 2), job); }, {"not Shardable"}));
  Shardable<torch::nn::LinearImpl> layer(2, 2);
  layer->to(torch::kDouble);
  EXPECT_TRUE(fails_with([&] { libtorch::fully_shard(*layer, job); }, {"'weight' is of type Double"}));
  layer->to(torch::kFloat);
  Job dry(DryRun{2});
  EXPECT_TRUE(fails_with([&] { libtorch::fully_shard(*layer, dry); }, {"a dry run"}));
  libtorch::fully_shard(*layer, job);
  job.add_optimizer(Sgd{});
  EXPECT_TRUE(fails_with([&] { libtorch::fully_shard(*layer, job); }, {"sharded already"}));

  EXPECT_THROW(layer(torch::ones({1, 3})), c10::Error);
  EXPECT_TRUE(fails_with([&] { layer(torch::ones({1, 2})).sum().backward({}, true, true); }, {"create_graph"}));
  layer(torch::ones({1, 2}));  // A graph that is thrown away.
  const Tensor loss = layer(torch::ones({1, 2}, torch::kDouble)).sum();
  loss.backward({}, true);
  loss.backward();
  EXPECT_FLOAT_EQ(job.step(), 2 * std::sqrt(6.0F));
}

// LibTorch's oneDNN is seldom the release that fsdp was built with.
TEST_F(Torch, ConvolvesBesideOurOwnKernels) {
  nn::JobContext context(job);
  const std::vector<float> ones(2 * 9 * 9 * 8, 1);
  const nn::Variable weight(context, std::span(ones).first(8 * 8 * 3 * 3), {8, 8, 3, 3});
  EXPECT_EQ(nn::conv2d({context, ones, {2, 9, 9, 8}}, weight).to_vector(), std::vector<float>(2 * 7 * 7 * 8, 72));
  EXPECT_TRUE(torch::conv2d(torch::ones({2, 8, 99, 99}), torch::ones({8, 8, 3, 3})).eq(72).all().item<bool>());
}

}  // namespace
}  // namespace fsdp::test
