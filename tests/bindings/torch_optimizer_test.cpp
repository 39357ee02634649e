// LibTorch's optimizers and schedulers on shards, and the rest of what a loop does between passes.
#include "tests/bindings/torch_support.h"

namespace fsdp::test {
namespace {

namespace optim = torch::optim;

struct LionOptions : optim::OptimizerCloneableOptions<LionOptions> {
  double get_lr() const override { return lr; }
  void set_lr(double rate) override { lr = rate; }
  double lr = 1e-2;
};

struct LionState : optim::OptimizerCloneableParamState<LionState> {
  void serialize(torch::serialize::OutputArchive& archive) const override {
    archive.write("exp_avg", exp_avg);
    archive.write("step", torch::tensor(step));
  }
  void serialize(torch::serialize::InputArchive& archive) override {
    Tensor count;
    archive.read("exp_avg", exp_avg);
    archive.read("step", count);
    step = count.item<int64_t>();
  }

  Tensor exp_avg;
  int64_t step = 0;
};

/// A user's optimizer, which counts its steps and replaces its state. With `kNormalizes` it is not element-wise.
template <bool kNormalizes>
struct SoftLion : optim::Optimizer {
  explicit SoftLion(const std::vector<optim::OptimizerParamGroup>& groups, const LionOptions& options = {})
      : Optimizer(groups, std::make_unique<LionOptions>(options)) {}

  Tensor step(LossClosure /*closure*/ = nullptr) override {
    const torch::NoGradGuard no_grad;
    for (optim::OptimizerParamGroup& group : param_groups_) {
      for (const Tensor& p : group.params()) {
        if (!p.grad().defined()) continue;
        auto& entry = state_[static_cast<void*>(p.unsafeGetTensorImpl())];
        if (!entry) entry = std::make_unique<LionState>();
        auto& own = static_cast<LionState&>(*entry);
        own.exp_avg = own.step++ == 0 ? p.grad().clone() : 0.9 * own.exp_avg + 0.1 * p.grad();
        const Tensor direction = kNormalizes ? own.exp_avg / own.exp_avg.norm() : (9 * own.exp_avg).tanh();
        p.sub_(direction, group.options().get_lr() / static_cast<double>(own.step));
      }
    }
    return {};
  }
};

std::vector<optim::OptimizerParamGroup> two_groups(Shardable<MlpImpl>& model) {
  std::vector<Tensor> matrices, vectors;
  for (const Tensor& parameter : model->parameters()) (parameter.dim() == 2 ? matrices : vectors).push_back(parameter);
  return {{matrices}, {vectors}};
}

/// Takes three steps, and three more in another job, whose ranks share the model in another way and keep it on disk.
template <class Base, class Options>
void expect_to_train_and_resume_like(const Options& options) {
  const SharedFolder folder;
  Shardable<MlpImpl> plain = Twins<>::make();
  Base expected(two_groups(plain), options);
  expected.param_groups()[1].options().set_lr(0.003);
  optim::StepLR expected_schedule(expected, 2, 0.5);
  for (const bool resumes : {false, true}) {
    fsdp_options job_options = kTorchOptions;
    job_options.shard_size = resumes ? 1 : 0;
    job_options.offload = resumes ? FSDP_OFFLOAD_DISK : FSDP_OFFLOAD_NONE;
    Job job(MPI_COMM_WORLD, job_options);
    Shardable<MlpImpl> model = Twins<>::make();
    libtorch::fully_shard(*model, job);
    libtorch::Optimizer<Base> sharded(two_groups(model), options);
    optim::Optimizer& optimizer = sharded;
    optimizer.param_groups()[1].options().set_lr(0.003);
    libtorch::Scheduler<optim::StepLR> schedule(optimizer, 2, 0.5);
    EXPECT_EQ(job.load(folder / "run").has_value(), resumes);
    for (int step = resumes ? 3 : 0; step < (resumes ? 6 : 3); ++step) {
      const Tensor loss = loss_on(model, own_part(whole_batch(step)));
      optimizer.zero_grad();
      loss.backward();
      expected.zero_grad();
      loss_on(plain, whole_batch(step)).backward();
      EXPECT_NEAR(job.clip_grad_norm(0.3F), torch::nn::utils::clip_grad_norm_(plain->parameters(), 0.3), 1e-5);
      optimizer.step();
      expected.step();
      schedule.step();
      expected_schedule.step();
    }
    EXPECT_TRUE(same_state(*model, *plain)) << (resumes ? "after resuming" : "");
    job.save(folder / "run", resumes ? 6 : 3);
    job.wait_for_save();
  }
}

// Dividing by a gradient's own size would magnify the rounding of those that are near zero, so epsilon is large.
TEST_F(Torch, SgdTrainsAndResumes) {
  expect_to_train_and_resume_like<optim::SGD>(optim::SGDOptions(0.1));
  expect_to_train_and_resume_like<optim::SGD>(optim::SGDOptions(0.1).momentum(0.9).dampening(0.3).weight_decay(0.1));
}

TEST_F(Torch, AdamAndAdamWTrainAndResume) {
  expect_to_train_and_resume_like<optim::Adam>(optim::AdamOptions(0.01).amsgrad(true).eps(1e-4));
  expect_to_train_and_resume_like<optim::AdamW>(optim::AdamWOptions(0.01).weight_decay(0.3).eps(1e-4));
}

TEST_F(Torch, AdagradAndRmsPropTrainAndResume) {
  expect_to_train_and_resume_like<optim::Adagrad>(
      optim::AdagradOptions(0.1).initial_accumulator_value(0.2).lr_decay(0.1));
  expect_to_train_and_resume_like<optim::RMSprop>(optim::RMSpropOptions(0.003).centered(true).momentum(0.5).eps(1e-4));
}

TEST_F(Torch, AUsersOptimizerTrainsAndResumes) { expect_to_train_and_resume_like<SoftLion<false>>(LionOptions()); }

TEST_F(Torch, OptimizersThatCannotTrainShardsAreRefused) {
  Shardable<MlpImpl> model;
  using Sgd = libtorch::Optimizer<optim::SGD>;
  EXPECT_TRUE(refused([&] { Sgd(model->parameters(), 0.1).step(); }, {"not sharded", "after fully_shard"}));
  libtorch::fully_shard(*model, job);
  EXPECT_TRUE(refused([&] { libtorch::Optimizer<SoftLion<true>>(two_groups(model)).step(); },
                      {"SoftLion cannot train shards"}));
  EXPECT_TRUE(
      refused([&] { libtorch::Optimizer<optim::LBFGS>(model->parameters()).step(); }, {"LBFGS cannot train shards"}));

  Sgd optimizer(model->head->parameters(), 0.1);
  loss_on(model, whole_batch(0)).backward();
  EXPECT_TRUE(refused([&] { optimizer.step(); }, {"no optimizer takes", "'stem.weight' and 3 more", "freeze it"}));
  optimizer.add_param_group({model->body->parameters()});
  for (const Tensor& parameter : model->stem->parameters()) parameter.set_requires_grad(false);
  optimizer.step();
  EXPECT_TRUE(refused([&] { torch::save(optimizer, "unwritten.pt"); }, {"job.save"}));
  if (size_in() == 1) return;
  optimizer.param_groups()[0].options().set_lr(0.1 * rank_in());
  EXPECT_TRUE(refused([&] { optimizer.step(); }, {"SGD(0)", "SGD(0.1)"}));
}

TEST_F(Torch, WhatWouldSkipTheGradientsFailsInTheFirstStep) {
  Shardable<MlpImpl> model;
  libtorch::fully_shard(*model, job);
  loss_on(model, whole_batch(0)).backward();
  EXPECT_TRUE(refused([&] { optim::SGD(model->parameters(), 0.1).step(); }, {"'stem.weight'", "libtorch::Optimizer"}));
  EXPECT_TRUE(refused([&] { optim::Adam(model->parameters()).step(); }, {"'stem.weight'", "libtorch::Optimizer"}));
  EXPECT_TRUE(refused([&] { torch::nn::utils::clip_grad_norm_(model->parameters(), 1); }, {"job.clip_grad_norm"}));
  EXPECT_TRUE(refused([&] { torch::nn::utils::clip_grad_value_(model->parameters(), 1); }, {"is sharded"}));
  EXPECT_TRUE(refused([&] { model->zero_grad(false); }, {"a plain zero_grad()"}));
  model->head->bias.mutable_grad() = torch::ones({3});
  EXPECT_TRUE(refused([&] { job.clip_grad_norm(1); }, {"'head.bias'", "assigned"}));
}

TEST_F(Torch, TwoOptimizersAndEachZeroGradConcernOnlyTheirOwnParameters) {
  Twins twins;
  libtorch::fully_shard(*twins.sharded, job);
  const auto rest = [](Shardable<MlpImpl>& model) {
    return std::vector{model->stem->weight, model->stem->bias, model->body->weight, model->body->bias};
  };
  libtorch::Optimizer<optim::SGD> of_head(twins.sharded->head->parameters(), 0.1), of_rest(rest(twins.sharded), 0.2);
  optim::SGD of_plain_head(twins.plain->head->parameters(), 0.1), of_plain_rest(rest(twins.plain), 0.2);
  for (int step = 0; step < 4; ++step) {
    backward_on_both(twins, whole_batch(step));
    for (optim::SGD* optimizer : std::array<optim::SGD*, 2>{&of_head, &of_plain_head}) {
      optimizer->step();
      optimizer->zero_grad();
    }
    if (step % 2 == 0) continue;
    for (Shardable<MlpImpl>* model : {&twins.sharded, &twins.plain}) (*model)->body->zero_grad();
    of_rest.step();
    of_plain_rest.step();
  }
  EXPECT_TRUE(same_state(twins));
  twins.sharded->zero_grad();
  EXPECT_EQ(job.step(), 0);
}

TEST_F(Torch, AnOptimizerMeasuresAndClipsOnlyItsOwnGradients) {
  Twins twins;
  libtorch::fully_shard(*twins.sharded, job);
  const auto first_layers = [](Shardable<MlpImpl>& model) {
    return std::vector{model->stem->weight, model->stem->bias, model->body->weight, model->body->bias,
                       model->head->bias};
  };
  libtorch::Optimizer<optim::SGD> optimizer(first_layers(twins.sharded), 1),
      other(std::vector{twins.sharded->head->weight}, 1);
  twins.sharded->head->weight.register_hook([](const Tensor& gradient) { return gradient * NAN; });
  backward_on_both(twins, whole_batch(0));
  EXPECT_NEAR(optimizer.clip_and_step(0.1F), torch::nn::utils::clip_grad_norm_(first_layers(twins.plain), 0.1), 1e-5);
  optim::SGD(first_layers(twins.plain), 1).step();
  other.step();
  EXPECT_TRUE(same_state(twins));
}

TEST_F(Torch, StateThatTheJobCannotKeepIsRefusedAndOptionsComeBack) {
  struct Counting : optim::SGD {
    using SGD::SGD;
    Tensor step(LossClosure closure) override {
      ++steps;
      return SGD::step(closure);
    }
    int steps = 0;
  };
  const SharedFolder folder;
  Shardable<MlpImpl> model;
  libtorch::fully_shard(*model, job);
  EXPECT_TRUE(
      refused([&] { libtorch::Optimizer<Counting>(model->parameters(), 0.1).step(); }, {"a member of its own"}));
  libtorch::Optimizer<optim::Adam> optimizer(model->parameters());
  auto& options = static_cast<optim::AdamOptions&>(optimizer.param_groups().front().options());
  options.weight_decay(0.5);
  job.save(folder / "run", 0);
  options.weight_decay(0);
  job.load(folder / "run");
  EXPECT_EQ(options.weight_decay(), 0.5);
  optimizer.state().clear();
  EXPECT_TRUE(refused([&] { optimizer.step(); }, {"state().clear()", "a new job"}));
}

TEST_F(Torch, ParametersFreezeAndUnfreezeBetweenStepsAndAcrossAResume) {
  const SharedFolder folder;
  Twins twins;
  const auto schedule = [](Shardable<MlpImpl>& model, int step) {
    for (const Tensor& parameter : model->body->parameters()) parameter.set_requires_grad(step >= 2);
    model->stem->weight.set_requires_grad(step != 1);
  };
  schedule(twins.sharded, 0);
  libtorch::fully_shard(*twins.sharded, job);
  add_sgd(twins);
  EXPECT_FALSE(job.sharded_state_dict(StateOf::kOptimizer).contains("body.weight/SGD/momentum_buffer"));
  for (int step = 0; step < 4; ++step) {
    schedule(twins.sharded, step);
    schedule(twins.plain, step);
    if (step == 3) job.save(folder / "run", 3);
    train(twins, whole_batch(step));
  }
  EXPECT_TRUE(same_state(twins));
  job.wait_for_save();

  Job other(MPI_COMM_WORLD, kTorchOptions);
  Shardable<MlpImpl> resumed;
  schedule(resumed, 0);
  libtorch::fully_shard(*resumed, other);
  libtorch::Optimizer<optim::SGD> optimizer(resumed->parameters(), optim::SGDOptions(0.1).momentum(0.9));
  schedule(resumed, static_cast<int>(other.load(folder / "run").value().step));
  optimizer.step([&] {
    Tensor loss = loss_on(resumed, own_part(whole_batch(3)));
    loss.backward();
    return loss;
  });
  EXPECT_TRUE(same_state(*resumed, *twins.plain));
}

TEST_F(Torch, NoSyncAccumulatesWithoutReducing) {
  Twins twins;
  libtorch::fully_shard(*twins.sharded, job);
  add_sgd(twins);
  const auto traffic_of_a_pass = [&](int batch) {
    const int64_t before = job.usage().sent_bytes;
    backward_on_both(twins, whole_batch(batch));
    return job.usage().sent_bytes - before;
  };
  traffic_of_a_pass(0);
  const int64_t usual = traffic_of_a_pass(1);
  {
    const NoSync quiet(job);
    EXPECT_EQ(traffic_of_a_pass(2) < usual, size_in() > 1);
  }
  traffic_of_a_pass(3);
  sharded_sgd->step();
  plain_sgd->step();
  EXPECT_TRUE(same_state(twins));
}

TEST_F(Torch, DealtMicroBatchesGiveTheBitsOfOneRank) {
  EXPECT_TRUE(refused([&] { job.deal(5); }, {"sum_gradients"}));
  const auto train_on = [](MPI_Comm ranks) {
    Job own(ranks, {.threads = 1, .sum_gradients = 1});
    Shardable<MlpImpl> model = Twins<>::make();
    libtorch::fully_shard(*model, own);
    libtorch::Optimizer<optim::SGD> optimizer(model->parameters(), 0.125);
    for (int step = 0; step < 3; ++step) {
      for (const auto [index, weight] : own.deal(5)) {
        (loss_on(model, whole_batch(5 * step + static_cast<int>(index))) * weight).backward();
      }
      own.step(0.5);
      own.zero_grad();
    }
    return own.full_state_dict();
  };
  const StateDict alone = train_on(MPI_COMM_SELF);
  for (const auto& [name, entry] : train_on(MPI_COMM_WORLD)) {
    EXPECT_TRUE(same_bits(entry.values(), alone.at(name).values())) << name;
  }
}

}  // namespace
}  // namespace fsdp::test
