// What a program sees of a job whose ranks are threads.
#include <array>
#include <set>

#include "fsdp/nn.h"
#include "tests/support/jobs.h"

namespace fsdp::test {
namespace {

/// Four units of square matrices under a root that has none.
struct FourUnits {
  explicit FourUnits(Job& job, int64_t matrix_width = 64) : context(job), width(matrix_width) {
    for (int i = 0; i < 4; ++i) net->append(nn::make<nn::Linear>(width, width, nn::LinearOptions{.bias = false}));
    nn::auto_wrap(net, context, nn::by_type<nn::Linear>());
  }

  void backward(int batch) {
    nn::sum(net(nn::Variable(context, random_floats(width, 10 * batch + context.job().rank()), {1, width}))).backward();
  }

  nn::JobContext context;
  int64_t width;
  nn::Handle<nn::Sequential> net = nn::make<nn::Sequential>();
};

TEST(Job, CombinesHostNumbersOverItsRanks) {
  run_jobs(3, [](Job& job) {
    EXPECT_EQ(job.size(), 3);
    std::array<double, 2> sums{1, 0x1p40 * job.rank() + 0.25};
    job.all_reduce(sums);
    EXPECT_EQ(sums, (std::array<double, 2>{3, 0x1p40 * 3 + 0.75}));
    EXPECT_EQ(job.all_reduce(-job.rank() - 1, Reduction::kMax), -1);
    EXPECT_TRUE(job.any_rank(job.rank() == 2));
    EXPECT_FALSE(job.any_rank(false));
  });
}

TEST(Job, AnExceptionOnOneThreadFailsTheOthersAndReachesTheCaller) {
  const auto body = [](Job& job) {
    if (job.rank() == 1) throw std::domain_error("the data ran dry");
    EXPECT_TRUE(fails_with([&] { job.any_rank(true); }, {"rank 1", "the data ran dry"}));
  };
  EXPECT_THROW(run_jobs(3, body), std::domain_error);
}

TEST(Job, NoSyncPutsOffTrafficButNotTheGradients) {
  std::vector<State> gradients;
  std::vector<int64_t> sent;
  for (const Sync sync : {Sync::kAll, Sync::kShardGroup, Sync::kNone}) {
    const auto body = [&](Job& job) {
      FourUnits model(job);
      {
        const NoSync quiet(job, sync);
        for (int batch = 0; batch < 3; ++batch) model.backward(batch);
      }
      const int64_t before = job.usage().sent_bytes;
      model.backward(3);
      const int64_t last_pass = job.usage().sent_bytes - before;
      State own = gradients_of(job);
      if (job.rank() != 0) return;
      gradients.push_back(std::move(own));
      sent.insert(sent.end(), {before, last_pass});
    };
    run_jobs(4, body, {.shard_size = 2});
  }
  EXPECT_EQ(gradients[0].size(), 4);
  for (const int deferred : {1, 2}) {
    EXPECT_TRUE(states_close(gradients[deferred], widen(gradients[0]), 1e-5, 1e-6));
    EXPECT_LT(sent[2 * deferred], sent[2 * deferred - 2]);
    EXPECT_EQ(sent[2 * deferred + 1], sent[1]);
  }
}

TEST(Job, EachUnitOfPrefetchDepthHoldsOneMoreUnitGathered) {
  constexpr int64_t kWidth = 4096;  // Pools grow in steps that would hide smaller units.
  std::vector<int64_t> bytes;
  for (const int32_t prefetch : {int32_t{FSDP_NO_PREFETCH}, 0, 2}) {
    Job job(DryRun{4, 2}, {.prefetch = prefetch});
    FourUnits model(job, kWidth);
    for (int batch = 0; batch < 2; ++batch) model.backward(batch);
    bytes.push_back(job.usage().gathered_bytes);
  }
  EXPECT_GE(bytes[1] - bytes[0], kWidth * kWidth * 4);
  EXPECT_GE(bytes[2] - bytes[1], kWidth * kWidth * 4);
}

TEST(Job, TakesOtherEngineOptionsUntilItsFirstUnit) {
  const auto first_loss = [](uint64_t opened_with, std::optional<uint64_t> changed_to) {
    float loss = 0;
    const auto body = [&](Job& job) {
      nn::JobContext context(job);
      if (changed_to) JobAccess::state(job).configure({.seed = *changed_to});
      const auto net = nn::make<nn::Sequential>(nn::make<nn::Linear>(8, 64), nn::make<nn::Dropout>(0.5F));
      nn::fully_shard(net, context);
      const float own = nn::sum(net(nn::Variable(context, random_floats(8, 1), {1, 8}))).item();
      if (job.rank() == 1) loss = own;
      EXPECT_TRUE(fails_with([&] { JobAccess::state(job).configure({}); }, {"once a model is sharded"}));
    };
    run_jobs(2, body, {.seed = opened_with});
    return loss;
  };
  const float expected = first_loss(7, {});
  EXPECT_EQ(first_loss(1, 7), expected);
  EXPECT_NE(first_loss(1, {}), expected);
}

TEST(Job, BackwardIsRefusedThroughWeightsThatAStepHasUpdatedSinceForward) {
  run_jobs(2, [](Job& job) {
    nn::JobContext context(job);
    const auto generator = nn::make<nn::Linear>(3, 3), critic = nn::make<nn::Linear>(3, 1);
    const auto both = nn::make<nn::Sequential>(generator, critic);
    nn::auto_wrap(both, context, nn::by_type<nn::Linear>());
    job.add_optimizer(Sgd{.lr = 0.1});
    const nn::Variable fake = generator(nn::Variable(context, random_floats(3, job.rank()), {1, 3}));
    const nn::Variable stale = nn::sum(critic(nn::detach(fake)));
    nn::sum(critic(nn::detach(fake))).backward();
    job.step();
    job.zero_grad();
    EXPECT_TRUE(fails_with([&] { stale.backward(); }, {"a step has updated", "forward again"}));
    job.zero_grad();
    EXPECT_NO_THROW(nn::sum(critic(fake)).backward()) << "the step has left the generator alone";
  });
}

TEST(Job, DropoutMasksOfTwoMicroBatchesDoNotOverlapWhenRowsAreTokens) {
  run_jobs(1, [](Job& job) {
    nn::JobContext context(job);
    constexpr int64_t kTokens = 4, kWidth = 64;
    const nn::Variable ones(context, std::vector<float>(kTokens * kWidth, 1), {kTokens, kWidth});
    std::set<std::vector<float>> masks;
    for (int64_t sample = 0; sample < 3; ++sample) {
      context.seed_dropout(7, sample, 1);
      const std::vector<float> rows = nn::dropout(ones, 0.5F).to_vector();
      for (auto row = rows.begin(); row != rows.end(); row += kWidth) masks.emplace(row, row + kWidth);
    }
    EXPECT_EQ(masks.size(), 3 * kTokens);
  });
}

TEST(Job, WithoutAModelNeitherSavesNorExports) {
  const ScratchFolder folder;
  run_jobs(2, [&](Job& job) {
    EXPECT_TRUE(fails_with([&] { job.save(folder.path(), 1); }, {"no model to save"}));
    EXPECT_TRUE(fails_with([&] { job.export_weights(folder.path()); }, {"no model to export"}));
  });
}

TEST(Job, MisuseIsRefusedAndTheJobGoesOn) {
  run_jobs(2, [](Job& job) {
    FourUnits model(job);
    const auto late = nn::make<nn::Linear>(2, 2);
    EXPECT_TRUE(fails_with([&] { const nn::FullParams full = nn::summon_full_params(late); }, {"not sharded yet"}));
    EXPECT_TRUE(fails_with([&] { late->weight.drop_gradient(); }, {"'weight'", "Shard the model first"}));
    EXPECT_TRUE(fails_with([&] { job.full_state_dict(StateOf::kOptimizer); }, {"no optimizer"}));
    job.add_optimizer(Sgd{});
    EXPECT_TRUE(fails_with([&] { nn::fully_shard(late, model.context); }, {"after the optimizer"}));
    EXPECT_TRUE(fails_with([&] { job.step(1, 1, job.rank() == 0 ? Norm::kOne : Norm::kMax); }, {"1-norm", "infinity"}));
    EXPECT_TRUE(fails_with([&] { job.full_state_dict().at("0.weight").values<int64_t>(); }, {"fp32", "int64"}));
    model.backward(0);
    EXPECT_GT(job.step(), 0);
  });
  EXPECT_TRUE(fails_with([] { const Job job(DryRun{2}, {.prefetch = -2}); }, {"FSDP_NO_PREFETCH"}));
  EXPECT_TRUE(fails_with([] { Job(DryRun{2}).full_state_dict(); }, {"a dry run has no values"}));
  EXPECT_TRUE(fails_with([] { const StateEntry entry({2, 2}, DType::kFloat32, 3, 2); }, {"[2, 2]", "from 3 on"}));
}

TEST(HostJob, AProcessThatWasStartedDirectlyIsAJobOfOneRankWithoutMpi) {
  for (int again = 0; again < 2; ++again) {
    Job job;
    FourUnits model(job);
    model.backward(0);
    EXPECT_EQ(job.size(), 1);
    EXPECT_EQ(job.full_gradients().size(), 4);
  }
  int started = 1;
  MPI_Initialized(&started);
  EXPECT_EQ(started, 0);
}

}  // namespace
}  // namespace fsdp::test
