// How a LibTorch model is cut into units, and what becomes of code that goes around them.
#include <torch/autograd.h>

#include "tests/bindings/torch_support.h"

namespace fsdp::test {
namespace {

using torch::nn::TransformerEncoderLayerImpl;

struct EncoderImpl : torch::nn::Module {
  explicit EncoderImpl(bool shardable_layers = false) {
    const auto options = torch::nn::TransformerEncoderLayerOptions(6, 2).dim_feedforward(7).dropout(0);
    const torch::nn::TransformerEncoderLayer layer(shardable_layers
                                                       ? Shardable<TransformerEncoderLayerImpl>(options).ptr()
                                                       : std::make_shared<TransformerEncoderLayerImpl>(options));
    encoder = register_module("encoder", torch::nn::TransformerEncoder(layer, 4));
  }

  Tensor forward(const Tensor& x) {
    return head(encoder(x.view({-1, 2, 6}).transpose(0, 1)).transpose(0, 1).flatten(0, 1));
  }

  torch::nn::TransformerEncoder encoder{nullptr};
  torch::nn::Linear head = register_module("head", torch::nn::Linear(6, 2));
};

TEST_F(Torch, ATransformerEncoderOfShardableLayersHasAUnitForEach) {
  Twins<EncoderImpl> twins(true);
  libtorch::fully_shard(*twins.sharded, job);
  EXPECT_EQ(job.shard_metadata().shards.size(), 5);
  add_sgd(twins);
  for (int step = 0; step < 3; ++step) train(twins, whole_batch(step, 6));
  EXPECT_TRUE(same_state(twins));
}

/// It has a custom function, a recurrent layer, a layer that runs twice, and a weight that its owner never sees.
struct MedleyImpl : torch::nn::Module {
  struct Scale : torch::autograd::Function<Scale> {
    static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& x, const Tensor& factor) {
      context->save_for_backward({x, factor});
      return x * factor;
    }
    static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                   const torch::autograd::variable_list& slopes) {
      const auto saved = context->get_saved_variables();
      return {slopes[0] * saved[1], (slopes[0] * saved[0]).sum(0)};
    }
  };

  Tensor forward(const Tensor& x) {
    const Tensor turned = twice->weight.t();
    Tensor y = Scale::apply(layers->forward(x), norm->weight);
    y = std::get<0>(lstm(twice(y).unsqueeze(0))).squeeze(0);
    return twice(y).matmul(turned);
  }

  torch::nn::Sequential layers =
      register_module("layers", torch::nn::Sequential(torch::nn::Linear(kFeatures, 9), torch::nn::GELU(),
                                                      torch::nn::Linear(9, 6), torch::nn::PReLU()));
  torch::nn::LayerNorm norm = register_module("norm", torch::nn::LayerNorm(std::vector<int64_t>{6}));
  torch::nn::LSTM lstm = register_module("lstm", torch::nn::LSTM(6, 6));
  torch::nn::Linear twice = register_module("twice", torch::nn::Linear(6, 6));
};

TEST_F(Torch, APolicyMakesUnitsOfPlainModules) {
  Twins<MedleyImpl> twins;
  EXPECT_TRUE(refused([&] { libtorch::auto_wrap(*twins.sharded, job, libtorch::by_size()); }, {"picks no module"}));
  libtorch::auto_wrap(*twins.sharded, job, libtorch::by_size(1));
  EXPECT_EQ(job.shard_metadata().shards.size(), 6);
  add_sgd(twins);
  for (int step = 0; step < 3; ++step) train(twins, whole_batch(step));
  EXPECT_TRUE(same_state(twins));
}

TEST_F(Torch, APolicysUnitsAreWholeOneAtATime) {
  constexpr int64_t kLayers = 16, kSide = 256;
  Shardable<torch::nn::SequentialImpl> stack;
  for (int i = 0; i < kLayers; ++i) stack->push_back(torch::nn::Linear(kSide, kSide));
  libtorch::auto_wrap(*stack, job, libtorch::by_type<torch::nn::LinearImpl>());
  for (int step = 0; step < 2; ++step) stack(torch::ones({1, kSide})).sum().backward();
  EXPECT_LT(job.usage().gathered_bytes, 8 * kSide * kSide * 4);  // Two gathers and two gradients, and room to spare.
}

TEST_F(Torch, AMethodOtherThanForwardRunsInsideCall) {
  Twins twins;
  libtorch::fully_shard(*twins.sharded, job);
  add_sgd(twins);
  const auto encode = [](Shardable<MlpImpl>& model, const Tensor& x) {
    return model->body(model->stem(x)).square().mean();
  };
  const Tensor own = own_part(whole_batch(0));
  EXPECT_TRUE(refused([&] { encode(twins.sharded, own); }, {"'stem.", "outside a call", "fsdp::libtorch::call"}));
  libtorch::call(*twins.sharded, [&] { return encode(twins.sharded, own); }).backward();
  encode(twins.plain, whole_batch(0)).backward();
  sharded_sgd->step();
  plain_sgd->step();
  EXPECT_TRUE(same_state(twins));
}

struct PenalizedImpl : torch::nn::Module {
  Tensor forward(const Tensor& x) {
    penalty = (head->bias + 1).sum() + head->weight.square().sum();
    if (clamps) head->weight.data().clamp_(-0.01, 0.01);
    return turned.defined() ? stem(x).matmul(turned) : head(stem(x).tanh());
  }

  torch::nn::Linear stem = register_module("stem", torch::nn::Linear(kFeatures, kHidden));
  torch::nn::Linear head = register_module("head", torch::nn::Linear(kHidden, 3));
  Tensor penalty, turned;
  bool clamps = false;
};

TEST_F(Torch, ALossInAMemberCountsInTheMainLossAndIsRefusedAlone) {
  Twins<PenalizedImpl> twins;
  libtorch::fully_shard(*twins.sharded, job);
  add_sgd(twins);
  const Tensor loss = loss_on(twins.sharded, own_part(whole_batch(0))), expected = loss_on(twins.plain, whole_batch(0));
  (loss + twins.sharded->penalty).backward();
  (expected + twins.plain->penalty).backward();
  sharded_sgd->step();
  plain_sgd->step();
  EXPECT_TRUE(same_state(twins));

  twins.sharded(whole_batch(1));
  EXPECT_TRUE(
      refused([&] { twins.sharded->penalty.backward(); }, {"'head.", "kept in a member", "Return that tensor"}));
}

TEST_F(Torch, ChangesThatTheJobWouldMissAreRefused) {
  Twins<PenalizedImpl> twins;
  Shardable<PenalizedImpl>& model = twins.sharded;
  const Tensor turned = model->head->weight.t();
  libtorch::fully_shard(*model, job);
  job.add_optimizer(Sgd{});
  const auto run = [&] { loss_on(model, whole_batch(0)).backward(); };

  model->turned = turned;
  EXPECT_TRUE(refused(run, {"shared its memory with the parameter 'head.weight'", "in forward"}));
  model->turned = model->head->weight.t();
  EXPECT_TRUE(refused(run, {"'head.weight'", "without passing through"}));
  model->turned = model->penalty = Tensor();
  job.zero_grad();

  model->clamps = true;
  EXPECT_TRUE(refused(run, {"'head.weight'", "clamp_", "summon_full_params"}));
  model->clamps = false;
  EXPECT_TRUE(same_state(twins, 0));

  const Tensor x = whole_batch(0).requires_grad_();
  EXPECT_TRUE(refused([&] { torch::autograd::grad({model(x).sum()}, {x}); }, {"autograd::grad", "input's grad()"}));
  const Tensor stale = loss_on(model, x);
  run();
  job.step();
  EXPECT_TRUE(refused([&] { stale.backward(); }, {"have changed since", "before the step"}));

  model->head = model->replace_module("head", torch::nn::Linear(kHidden, 3));
  EXPECT_TRUE(refused(run, {"'head.weight' was added or replaced", "before fully_shard"}));
}

TEST_F(Torch, ALoopGoesOnAfterABackwardThatFailed) {
  Twins<MedleyImpl> twins;
  libtorch::auto_wrap(*twins.sharded, job, libtorch::by_size(1));
  add_sgd(twins);
  bool fails = false;
  twins.sharded->norm->weight.register_hook([&](const Tensor& /*gradient*/) {
    if (std::exchange(fails, false)) throw Error("a bad batch");
  });
  for (int step = 0; step < 3; ++step) {
    fails = true;
    const Tensor loss = loss_on(twins.sharded, whole_batch(9));
    EXPECT_TRUE(refused([&] { loss.backward(); }, {"a bad batch"}));
    if (step == 1) job.zero_grad();
    train(twins, whole_batch(step));
  }
  EXPECT_TRUE(same_state(twins));
}

TEST_F(Torch, AnFp64InputKeepsItsDigitsAndAHalfModelItsDType) {
  struct ClockImpl : torch::nn::Module {
    Tensor forward(const Tensor& time) { return layer((time - 1.7e9).to(layer->weight.scalar_type())); }
    torch::nn::Linear layer = register_module("layer", torch::nn::Linear(1, 2));
  };
  Twins<ClockImpl> twins;
  for (Shardable<ClockImpl>* model : {&twins.sharded, &twins.plain}) (*model)->to(torch::kBFloat16);
  libtorch::fully_shard(*twins.sharded, job);
  const Tensor time = torch::full({1, 1}, 1.7e9 + 30, torch::kDouble);
  EXPECT_TRUE(twins.sharded(time).equal(twins.plain(time)));
  EXPECT_TRUE(refused([&] { twins.sharded->to(torch::kHalf); }, {"cannot be converted", "ShardOptions::precision"}));
  twins.sharded->register_buffer("late", torch::zeros({1}));
  EXPECT_TRUE(refused([&] { twins.sharded(time); }, {"buffer 'late'", "before fully_shard"}));
}

TEST_F(Torch, ParametersThatOverlapAreRefused) {
  Shardable<MlpImpl> model;
  model->register_parameter("turned", model->head->weight.detach().t());
  EXPECT_TRUE(refused([&] { libtorch::fully_shard(*model, job); }, {"'head.weight' and 'turned'", "same memory"}));
}

/// It has all that a second run could get wrong: dropout, running statistics, a buffer that it reads and changes, a
/// unit inside it, and results that need no gradient or get none.
struct NoisyImpl : torch::nn::Module {
  std::vector<Tensor> forward(const Tensor& x, double gain) {
    ++runs;
    const Tensor hidden = torch::dropout(norm(layer(x)), 0.3, is_training()) * level.mul_(gain).clone();
    activation = hidden.storage().getWeakStorageImpl();
    return {x.detach() + 1, inner(hidden).tanh(), x.sin()};
  }

  torch::nn::Linear layer =
      register_module("layer", torch::nn::Linear(torch::nn::LinearOptions(kFeatures, 8).bias(false)));
  torch::nn::BatchNorm1d norm = register_module("norm", torch::nn::BatchNorm1d(8));
  Shardable<torch::nn::LinearImpl> inner = register_module("inner", Shardable<torch::nn::LinearImpl>(8, kFeatures));
  Tensor level = register_buffer("level", torch::ones({1}));
  std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> activation;
  int runs = 0;
};

struct NoisyPairImpl : torch::nn::Module {
  Tensor forward(const Tensor& x) { return second(first(x, 1.25)[1], 0.75)[1]; }

  Shardable<NoisyImpl> first = register_module("first", Shardable<NoisyImpl>());
  Shardable<NoisyImpl> second = register_module("second", Shardable<NoisyImpl>());
};

TEST_F(Torch, CheckpointedActivationsAreFreedAndChangeNoBit) {
  Twins<NoisyPairImpl> twins;
  Job other(MPI_COMM_WORLD, kTorchOptions);
  libtorch::fully_shard(*twins.sharded, job, {.checkpoint_activations = true, .synchronize_batch_norms = true});
  libtorch::fully_shard(*twins.plain, other, {.synchronize_batch_norms = true});
  std::vector<Tensor> later_noise;
  for (const auto& [model, own] : {std::pair(&twins.sharded, &job), std::pair(&twins.plain, &other)}) {
    own->add_optimizer(Sgd{.lr = 0.1});
    torch::manual_seed(rank_in());
    for (int step = 0; step < 3; ++step) {
      const Tensor loss = loss_on(*model, own_part(whole_batch(step)));
      loss.backward();
      own->step();
      own->zero_grad();
    }
    later_noise.push_back(torch::rand({3}));
  }
  EXPECT_EQ(twins.sharded->first->runs, 6);
  EXPECT_TRUE(later_noise[0].equal(later_noise[1]));
  const auto whole = libtorch::summon_full_params(*twins.plain);
  EXPECT_TRUE(same_state(twins, 0));
}

TEST_F(Torch, ACheckpointedUnitKeepsOnlyItsInputs) {
  Shardable<NoisyPairImpl> model;
  libtorch::fully_shard(*model, job, {}, [](const std::string& path, libtorch::ShardOptions& options) {
    options.checkpoint_activations = path == "first";
  });
  const Tensor loss = loss_on(model, whole_batch(0));
  EXPECT_TRUE(model->first->activation->expired());
  EXPECT_FALSE(model->second->activation->expired());
}

TEST_F(Torch, ACheckpointedUnitRunsAgainAsItFirstDidOrFails) {
  Shardable<NoisyPairImpl> model;
  libtorch::fully_shard(*model, job, {.checkpoint_activations = true});
  model->second->layer->weight.set_requires_grad(false);
  const Tensor loss = loss_on(model, whole_batch(0));
  model->second->layer->weight.set_requires_grad(true);
  loss.backward();
  const StateEntry gradient = job.full_gradients().at("second.layer.weight");
  EXPECT_EQ(std::ranges::count(gradient.values(), 0.0F), gradient.numel());

  const Tensor later = loss_on(model, whole_batch(1));
  model->second->norm->eval();
  EXPECT_TRUE(refused([&] { later.backward(); }, {"'second' gave other results"}));
}

TEST_F(Torch, CheckpointingIsRefusedWhereCallsCannotBeSeen) {
  Shardable<EncoderImpl> plain_layers(false), shardable_layers(true);
  const libtorch::ShardOptions options{.checkpoint_activations = true};
  EXPECT_TRUE(refused([&] { libtorch::fully_shard(*plain_layers, job, options); }, {"there are none"}));
  EXPECT_TRUE(refused(
      [&] { libtorch::auto_wrap(*plain_layers, job, libtorch::by_type<TransformerEncoderLayerImpl>(), options); },
      {"'encoder.layers.0'", "Declare it as Shardable"}));
  libtorch::fully_shard(*shardable_layers, job, options);
  EXPECT_TRUE(
      refused([&] { shardable_layers(whole_batch(0, 6)); }, {"'encoder.layers.0'", "called as a plain module"}));
}

}  // namespace
}  // namespace fsdp::test
