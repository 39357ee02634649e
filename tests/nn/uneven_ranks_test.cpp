// Ranks that do different things: they either reach the right result together, or all fail and say why.
#include <numeric>

#include "tests/nn/scenario.h"

namespace fsdp::test {
namespace {

using namespace nn;

struct Looping : Module {
  Variable forward(const Variable& input, int calls) const {
    Variable x = trunk(input);
    for (int call = 0; call < calls; ++call) x = head(x);
    return x;
  }

  Handle<Linear> trunk = add_module<Linear>("trunk", 4, 4), head = add_module<Linear>("head", 4, 4);
};

std::function<Model()> looping(const std::function<int(const Batch&)>& calls) {
  return [calls] {
    const auto net = make<Looping>();
    const auto shard = [net](JobContext& context, const ShardOptions& options) {
      for (const auto& child : net->children()) fully_shard(*child, context, options);
    };
    return Model{net.shared(), shard, [=](const Batch& batch) { return sum(net(batch.floats({2, 4}), calls(batch))); }};
  };
}

TEST(UnevenRanks, AUnitThatIsCalledThreeTimesEverywhereSumsThreeContributions) {
  run_ranks(
      2, [](const Rank& rank) { train_beside_reference(rank, looping([](const Batch& /*batch*/) { return 3; }), {}); });
}

TEST(UnevenRanks, AUnitThatIsCalledMoreOftenOnOneRankIsNamedWithTheStep) {
  const auto model = looping([](const Batch& batch) { return batch.step == 1 && batch.rank == 1 ? 3 : 1; });
  const auto train = [&](const Rank& rank) { train_beside_reference(rank, model, {}); };
  // On the calling thread, one rank waits in a gather and the other in a reduction, and the two never meet.
  for (const bool background : {true, false}) {
    expect_in_each(failures(2, train, background), {"diverged", "rank 0", "rank 1", "'unit head at step 2'"});
  }
}

TEST(UnevenRanks, AStateDictOnOneRankAloneIsNamedLongBeforeTheTimeout) {
  const auto body = [](const Rank& rank) {
    Job job = open_job(rank);
    JobContext context(job);
    const auto net = dense(2, 2);
    fully_shard(net, context);
    if (rank.index() == 0) job.full_state_dict();
    sum(net(Batch{context}.floats({1, 2}))).item();
  };
  expect_in_each(failures(3, body),
                 {"diverged", "rank 0 called broadcast 'weight'", "all_gather 'unit root at step 1'"});
}

TEST(UnevenRanks, AnotherModelOrOtherOptionsAreFoundBeforeTheFirstStep) {
  const auto shard = [](const Rank& rank, int64_t width, DType dtype, int shard_size) {
    Job job = open_job(rank, {.shard_size = shard_size});
    JobContext context(job);
    fully_shard(dense(width, 12 / width, false), context, {{dtype}});
  };
  const auto refused = [](int ranks, const std::function<void(const Rank&)>& body,
                          const std::vector<std::string_view>& parts) {
    return fails_with([&] { run_ranks(ranks, body); }, parts);
  };
  using enum DType;
  EXPECT_TRUE(refused(3, [&](const Rank& rank) { shard(rank, rank.index() == 2 ? 3 : 4, kFloat32, 0); },
                      {"rank 2", "new unit root", "12 elements"}));
  EXPECT_TRUE(refused(2, [&](const Rank& rank) { shard(rank, 4, rank.index() == 1 ? kFloat16 : kFloat32, 0); },
                      {"rank 1", "fp16/fp32"}));
  EXPECT_TRUE(refused(2, [&](const Rank& rank) { shard(rank, 4, kFloat32, rank.index()); },
                      {"rank 1", "shard size 1", "shard size 2"}));
  EXPECT_TRUE(refused(3, [&](const Rank& rank) { shard(rank, 4, kFloat32, 2); }, {"3 ranks", "groups of 2"}));
}

TEST(UnevenRanks, AnExceptionOnOneRankReachesTheOthersWithItsUnitAndStep) {
  struct Faulty : Module {
    Variable forward(const Variable& x) const {
      if (broken) throw std::runtime_error("a bad sample");
      return layer(x);
    }
    Handle<Linear> layer = add_module<Linear>("layer", 2, 2);
    bool broken = false;
  };
  std::vector<std::string> messages = failures(3, [](const Rank& rank) {
    Job job = open_job(rank);
    JobContext context(job);
    const auto faulty = make<Faulty>();
    const auto net = chain(dense(2, 2), faulty);
    fully_shard(faulty, context);
    fully_shard(net, context);
    job.add_optimizer(Sgd{});
    for (int step = 1; step <= 5; ++step) {
      faulty->broken = rank.index() == 1 && step == 3;
      sum(net(Batch{context}.floats({1, 2}))).backward();
      job.step(1);
    }
  });
  EXPECT_EQ(messages[1], "a bad sample");
  expect_in_each({messages[0], messages[2]}, {"rank 1 reports: in forward of unit 1 at step 3"});
}

TEST(UnevenRanks, ThoseThatRunOutOfBatchesKeepTheOthersCompany) {
  const std::array<int, 3> batches{5, 3, 0};
  const auto run = [&](const Rank& rank, bool training, const std::vector<int>& samples) {
    Job job = open_job(rank, {.sum_gradients = 1});
    JobContext context(job);
    const auto net = chain(dense(3, 4), make<Gelu>(), dense(4, 2));
    fully_shard(*net->children()[0], context);
    fully_shard(net, context);
    std::optional<NoGrad> no_grad;
    if (!training) no_grad.emplace(context);
    double total = 0;  // So few floats of like size add up without rounding.
    for (size_t next = 0; job.any_rank(next < samples.size()); ++next) {
      const bool left = next < samples.size();
      const Variable loss = sum(net(Batch{context, 0, left ? samples[next] : 0}.floats({left ? 1 : 0, 3})));
      total += loss.item();
      if (training) loss.backward();
    }
    const double metric = job.all_reduce(total);
    return std::pair(metric, gradients_of(job));
  };
  for (const bool training : {false, true}) {
    std::pair<double, State> alone;
    run_ranks(1, [&](const Rank& rank) { alone = run(rank, training, {0, 1, 2, 3, 4, 5, 6, 7}); });
    run_ranks(3, [&](const Rank& rank) {
      std::vector<int> samples(batches[rank.index()]);
      std::iota(samples.begin(), samples.end(), 5 * rank.index());
      const auto [metric, gradients] = run(rank, training, samples);
      EXPECT_EQ(metric, alone.first);
      EXPECT_EQ(gradients.size(), training ? 4 : 0);
      EXPECT_TRUE(states_close(gradients, widen(alone.second), 1e-5, 1e-6));
    });
  }
}

TEST(UnevenRanks, ATiedWeightWithUnevenShardsIsStoredDecayedAndCountedOnce) {
  for (const int ranks : {2, 3, 4}) {
    run_ranks(ranks, [](const Rank& rank) {
      const auto build = [] {
        const auto table = make<Embedding>(7, 3);
        const auto net = chain(table, make<Linear>(table->weight));
        const auto shard = [net](JobContext& context, const ShardOptions& options) {
          for (const auto& child : net->children()) fully_shard(*child, context, options);
        };
        return Model{net.shared(), shard, [net](const Batch& batch) {
                       const Variable logits = net(batch.ids({5}, 7));
                       return cross_entropy_sum(logits, batch.ids({5}, 7, 1));
                     }};
      };
      const Training training{.rule = Sgd{.lr = 0.1, .weight_decay = 0.1}, .clip = 1, .job = {.alignment = 1}};
      EXPECT_EQ(train_beside_reference(rank, build, training).size(), 1);
    });
  }
}

TEST(FrozenBlocks, CostNeitherGatheredMemoryNorGradients) {
  static constexpr int64_t kWidth = 128;
  std::vector<int64_t> gathered;
  for (const int depth : {4, 16}) {
    const auto build = [depth] {
      const auto net = chain();
      for (int i = 0; i < depth; ++i) {
        const auto matrix = dense(kWidth, kWidth, false);
        matrix->weight.freeze();
        net->append(chain(matrix, make<LayerNorm>(kWidth)));
      }
      const auto shard = [net](JobContext& context, const ShardOptions& options) {
        for (const auto& block : net->children()) fully_shard(*block, context, options);
      };
      return Model{net.shared(), shard, [net](const Batch& batch) {
                     const Variable y = net(batch.floats({1, kWidth}));
                     return squared_error_sum(y, batch.floats({1, kWidth}, 1));
                   }};
    };
    run_ranks(2, [&](const Rank& rank) {
      train_beside_reference(rank, build, {.steps = 2, .rule = AdamW()});
      const auto peak = [&](Use use) { return rank.device().pool(use).stats().peak_live_bytes; };
      EXPECT_EQ(peak(Use::kGradients), depth * kWidth * 4);
      EXPECT_EQ(peak(Use::kOptimizer), 2 * depth * kWidth * 4);
      if (rank.index() == 0) gathered.push_back(peak(Use::kGathered));
    });
  }
  EXPECT_EQ(gathered[0], gathered[1]);
}

}  // namespace
}  // namespace fsdp::test
