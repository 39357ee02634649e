#include "tests/nn/scenario.h"
#include "tests/support/spy.h"

namespace fsdp::test {
namespace {

using namespace nn;

/// Runs any function as its forward.
template <class Result = Variable>
struct Lambda : Module {
  explicit Lambda(std::function<Result(const Variable&)> function) : forward(std::move(function)) {}
  std::function<Result(const Variable&)> forward;
};

Variable leaf(Context& context, const Shape& shape) { return Variable::leaf(Batch{context}.floats(shape)); }

int64_t live_activations(const Context& context) { return context.device().pool(Use::kActivations).stats().live_bytes; }

TEST(Recompute, KeepsOnlyInputsAndResultsAndReplaysMasksAndAutocast) {
  const auto backend = open_backend();
  std::vector<std::vector<float>> gradients;
  for (const int mode : {0, 1, 2}) {
    Context context(*backend);
    const Variable x = leaf(context, {64, 64});
    const Variable weight = leaf(context, {64, 64});
    int runs = 0;
    const auto block = make<Lambda<>>([&](const Variable& input) {
      ++runs;
      return cast(gelu(dropout(linear(gelu(dropout(input, 0.3F)), weight), 0.3F)), DType::kFloat32);
    });
    if (mode > 0) checkpoint_activations(block, context, {.offload_inputs = mode == 2});
    const int64_t before = live_activations(context);
    Variable y = x;
    for (int call = 0; call < 3; ++call) {
      const Autocast autocast(context, DType::kBFloat16);
      y = block(y);
    }
    if (mode > 0) {
      const bool parked = mode == 2 && device_under_test() != DeviceChoice::kCpu;
      EXPECT_EQ(live_activations(context) - before, (parked ? 1 : 3) * value_of(x).bytes());
    }
    const uint64_t masks = context.mode().masks_drawn;
    sum(y).backward();
    EXPECT_EQ(runs, mode > 0 ? 6 : 3);
    EXPECT_EQ(context.mode().masks_drawn, masks);
    EXPECT_FALSE(context.autocast());
    gradients.push_back(read_floats(*backend, value_of(x.grad())));
    gradients.push_back(read_floats(*backend, value_of(weight.grad())));
    {
      const NoGrad no_grad(context);
      EXPECT_FALSE(block(x).requires_grad());
    }
  }
  for (size_t i = 2; i < gradients.size(); ++i) EXPECT_TRUE(same_bits(gradients[i], gradients[i % 2]));
}

TEST(Recompute, StopsAfterTheLastActivationThatBackwardNeeds) {
  const auto backend = open_backend();
  Context context(*backend);
  const Variable x = leaf(context, {2, 2});
  int tails = 0;
  const auto block = make<Lambda<>>([&](const Variable& input) {
    const Variable hidden = gelu(input);
    ++tails;
    return linear(hidden, x);
  });
  checkpoint_activations(block, context);
  sum(block(x)).backward();
  EXPECT_EQ(tails, 1);
}

TEST(Recompute, ServesTwoBackwardPassesFromTwoResults) {
  const auto backend = open_backend();
  std::vector<std::vector<float>> gradients;
  for (const bool checkpointed : {false, true}) {
    Context context(*backend);
    const Variable x = leaf(context, {3, 5});
    const auto block = make<Lambda<std::vector<Variable>>>([](const Variable& input) {
      return std::vector{gelu(gelu(input)), relu(input * -2), input};
    });
    if (checkpointed) checkpoint_activations(block, context, {.offload_inputs = true});
    for (const Variable& result : block(x)) sum(result).backward();
    gradients.push_back(read_floats(*backend, value_of(x.grad())));
  }
  EXPECT_TRUE(same_bits(gradients[1], gradients[0]));
}

TEST(Recompute, AForwardThatCannotBeRepeatedIsNamed) {
  const auto backend = open_backend();
  Context context(*backend);
  const Variable x = leaf(context, {4, 4});
  Variable escaped;
  int64_t rows = 4;
  const auto block = make<Lambda<>>([&](const Variable& input) { return gelu(escaped = gelu(slice(input, 0, rows))); });
  const auto net = chain(block);
  checkpoint_activations(block, context);

  Variable loss = sum(net(x));
  EXPECT_TRUE(fails_with([&] { gelu(escaped); }, {"dropped", "Return it"}));
  rows = 3;
  EXPECT_TRUE(fails_with([&] { loss.backward(); }, {"'0'", "other operations"}));
  loss = sum(net(x));
  net->eval();
  EXPECT_TRUE(fails_with([&] { loss.backward(); }, {"'0'", "between train and eval"}));
}

TEST(Recompute, AroundAUnitGathersNoMoreOftenThanInsideIt) {
  run_ranks(2, [](const Rank& rank) {
    for (const bool around : {false, true}) {
      Spy spy(rank.communicator, rank.device().space());
      Job job = open_job({rank.backend, spy});
      JobContext context(job);
      const auto net = chain();
      for (int i = 0; i < 3; ++i) net->append(chain(dense(4, 4), make<Gelu>(), dense(4, 4)));
      for (const auto& block : net->children()) {
        if (!around) checkpoint_activations(*block, context);
        fully_shard(*block, context);
        if (around) checkpoint_activations(*block, context);
      }
      fully_shard(net, context);
      for (int step = 0; step < 2; ++step) {
        sum(net(Batch{context}.floats({2, 4}))).backward();
        EXPECT_EQ(spy.take(Operation::kAllGather).size(), 2 * 3);
      }
      EXPECT_EQ(rank.device().pool(Use::kGathered).stats().live_bytes, 0);
    }
  });
}

/// The ranks use different experts, so they drop different activations, and the last unit's matter on rank 0 alone.
TEST(Recompute, RanksThatDropDifferentActivationsStillGatherAlike) {
  struct Experts : Module {
    Variable forward(const Variable& x, bool deep) const { return deep ? a(gelu(gelu(x))) : b(x); }
    Handle<Linear> a = add_module<Linear>("a", 4, 4), b = add_module<Linear>("b", 4, 4);
  };
  struct Net : Module {
    Variable forward(const Variable& x, bool deep) const {
      const Variable first = early(x, deep);
      return first + late(x, deep);
    }
    Handle<Experts> early = add_module<Experts>("early"), late = add_module<Experts>("late");
  };
  run_ranks(3, [](const Rank& rank) {
    const auto build = [] {
      const auto net = make<Net>();
      const auto shard = [net](JobContext& context, const ShardOptions& options) {
        fully_shard(net->early, context, options);
        fully_shard(net->late, context, options);
        checkpoint_activations(net, context);
      };
      return Model{net.shared(), shard, [net](const Batch& batch) {
                     return sum(net(batch.floats({2, 4}), batch.rank == batch.step));
                   }};
    };
    train_beside_reference(rank, build, {});
  });
}

}  // namespace
}  // namespace fsdp::test
