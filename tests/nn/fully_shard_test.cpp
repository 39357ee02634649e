// However a model is divided into units and ranks, it must train like the same model whole on one rank, which in turn
// is checked against finite differences and fp64 elsewhere.
#include "fsdp/core/error.h"
#include "fsdp/nn/layers.h"
#include "nn/autograd.h"
#include "tests/support/jobs.h"

namespace fsdp::nn {
namespace {

using test::fails_with;
using test::Rank;
using test::run_ranks;

constexpr int kVocabulary = 7;
constexpr int kWidth = 3;
constexpr int kMicroBatches = 12;  // A whole number of rounds on 1 to 4 ranks.

struct Experts : Module {
  Handle<Linear> even = add_module<Linear>("even", kWidth, kWidth);
  Handle<Linear> odd = add_module<Linear>("odd", kWidth, kWidth);
  Handle<Linear> unused = add_module<Linear>("unused", kWidth, kWidth);

  Variable forward(const Variable& x, int choice) const { return choice % 2 == 0 ? even(x) : gelu(odd(x)); }
};

struct Block : Module {
  Handle<LayerNorm> norm = add_module<LayerNorm>("norm", kWidth);
  Handle<Experts> experts = add_module<Experts>("experts");

  Variable forward(const Variable& x, int choice) const { return x + experts(norm(x), choice); }
};

struct Net : Module {
  Handle<Embedding> table = add_module<Embedding>("table", kVocabulary, kWidth);
  std::vector<Handle<Block>> blocks = add_modules<Block>("blocks", 2);
  Handle<Linear> repeated = add_module<Linear>("repeated", kWidth, kWidth);
  Handle<Linear> head = add_module<Linear>("head", table->weight);

  Variable forward(const Variable& ids, int choice) const {
    Variable x = table(ids);
    for (const auto& block : blocks) x = block(repeated(x), choice);
    return head(repeated(x));
  }
};

using Wrapping = std::function<void(const Handle<Net>&, JobContext&)>;

Variable loss_of(const Handle<Net>& net, Context& context, int index) {
  const int rows = index % 4;
  const Variable ids(context, test::random_ids(rows, kVocabulary, index), {rows});
  return cross_entropy_sum(net(ids, index), Variable(context, test::random_ids(rows, kVocabulary, 50 + index), {rows}));
}

test::State train(int ranks, const Wrapping& wrap) {
  test::State state;
  run_ranks(ranks, [&](const Rank& rank) {
    Job job = test::open_job(rank, {.sum_gradients = 1, .alignment = 1});
    JobContext context(job);
    const auto net = make<Net>();
    net->blocks[0]->experts->odd->weight.freeze();
    wrap(net, context);
    job.add_optimizer(Sgd{.lr = 0.01, .momentum = 0.9, .weight_decay = 0.1});
    for (int step = 0; step < 3; ++step) {
      loss_of(net, context, 1);  // A graph that is thrown away.
      for (int index = rank.index(); index < kMicroBatches; index += ranks)
        loss_of(net, context, index + step).backward();
      job.step(5);
      job.zero_grad();
      const NoGrad no_grad(context);
      loss_of(net, context, 2);
    }
    test::State mine = test::weights_of(job);
    if (rank.index() == 0) state = std::move(mine);
  });
  return state;
}

class FullyShardOnRanks : public testing::TestWithParam<int> {
 protected:
  /// Sums are grouped differently, which shows in the last bits.
  static void expect_like_whole(const Wrapping& wrap) {
    const test::State whole = train(1, [](const Handle<Net>& net, JobContext& context) { fully_shard(net, context); });
    EXPECT_TRUE(test::states_close(train(GetParam(), wrap), test::widen(whole), 1e-5, 1e-6));
  }
};
INSTANTIATE_TEST_SUITE_P(, FullyShardOnRanks, testing::Values(1, 2, 3, 4));

TEST_P(FullyShardOnRanks, UnitsThatNestAreCalledSeveralTimesAndUseOtherParametersOnEachRank) {
  expect_like_whole([](const Handle<Net>& net, JobContext& context) {
    for (const auto& block : net->blocks) {
      fully_shard(block->experts, context);
      fully_shard(block, context);
    }
    fully_shard(net->repeated, context);
    fully_shard(net, context);
  });
}

TEST_P(FullyShardOnRanks, WeightsTiedAcrossUnitsUnderARootWithoutParameters) {
  expect_like_whole([](const Handle<Net>& net, JobContext& context) {
    fully_shard(net->table, context);
    fully_shard(net->head, context);
    fully_shard(net->repeated, context, {.reshard_after_forward = false});
    for (const auto& block : net->blocks) fully_shard(block, context, {.reshard_after_forward = false});
    fully_shard(net, context);
  });
}

TEST_P(FullyShardOnRanks, ARootThatBorrowsFromAnInnerUnitAndReshards) {
  expect_like_whole([](const Handle<Net>& net, JobContext& context) {
    fully_shard(net->table, context);
    fully_shard(net, context, {.reshard_after_forward = true});
  });
}

TEST(FullyShard, NamesParametersByTheirPathsAndStoresTiedOnesOnce) {
  run_ranks(2, [](const Rank& rank) {
    Job job = test::open_job(rank);
    JobContext context(job);
    const auto net = make<Net>();
    fully_shard(net->blocks[1], context);
    fully_shard(net->head, context);
    fully_shard(net, context);
    const test::State state = test::weights_of(job);
    EXPECT_EQ(state.size(), 1 + 2 * 8 + 2);
    EXPECT_TRUE(state.contains("blocks.1.experts.odd.bias"));
    EXPECT_TRUE(state.contains("table.weight"));
    EXPECT_EQ(net->head->weight.names(), std::vector<std::string>({"table.weight", "head.weight"}));
  });
}

TEST(FullyShard, AnExceptionInForwardOrBackwardLeavesNothingGathered) {
  struct Faulty : Module {
    Handle<Linear> layer = add_module<Linear>("layer", 2, 2);

    Variable forward(const Variable& x, Phase when) const {
      if (when == Phase::kForward) throw Error("in forward");
      return layer(record(value_of(x), {x}, [](const Gradients& /*d*/) { throw Error("in backward"); }));
    }
  };
  run_ranks(2, [](const Rank& rank) {
    Job job = test::open_job(rank);
    JobContext context(job);
    const auto faulty = make<Faulty>();
    fully_shard(faulty, context, {.reshard_after_forward = true});
    const Variable x = Variable::leaf({context, std::vector<float>{1, 2}, {1, 2}});
    EXPECT_TRUE(fails_with([&] { faulty(x, Phase::kForward); }, {"in forward"}));
    EXPECT_TRUE(fails_with([&] { sum(faulty(x, Phase::kBackward)).backward(); }, {"in backward"}));
    job.zero_grad();
    EXPECT_EQ(rank.device().pool(Use::kGathered).stats().live_bytes, 0);
    EXPECT_EQ(rank.device().pool(Use::kReduce).stats().live_bytes, 0);
    EXPECT_NO_THROW(job.full_state_dict());
  });
}

TEST(FullyShard, MisuseIsRefusedWithItsRemedy) {
  run_ranks(2, [](const Rank& rank) {
    Job job = test::open_job(rank);
    JobContext context(job);
    const auto net = make<Net>();
    const Variable x(context, std::vector<float>(kWidth), {1, kWidth});
    EXPECT_TRUE(fails_with(
        [&] {
          fully_shard(net, context, {{DType::kFloat32, DType::kInt32}});
        },
        {"int32 reductions"}));
    fully_shard(net->repeated, context);
    EXPECT_TRUE(fails_with([&] { fully_shard(net->repeated, context); }, {"'repeated'", "already"}));
    EXPECT_TRUE(fails_with([&] { net->repeated->forward(x); }, {"'repeated.", "not gathered", "module(x)"}));
  });
}

}  // namespace
}  // namespace fsdp::nn
