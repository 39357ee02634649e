#include "fsdp/nn/custom_op.h"

#include "examples/extending/custom_ops.h"
#include "kernels/dry_backend.h"
#include "tests/nn/scenario.h"
#include "tests/support/expect.h"

namespace fsdp::test::custom {
namespace {

using nn::Variable;
using nn::Variables;

class CustomOp : public testing::Test {
 protected:
  Variable leaf(const std::vector<float>& values) { return Variable::leaf({context, values, {std::ssize(values)}}); }

  std::unique_ptr<Backend> backend = open_backend();
  nn::Context context{*backend};
};

/// A kernel that runs on any device, since all that it does is have the stream copy.
Variable copy_by_kernel(const Variable& x) {
  Stream& compute = x.context().device().compute();
  const auto body = [&](const nn::KernelArguments& arguments) {
    EXPECT_EQ(arguments.on_gpu(), device_under_test() != DeviceChoice::kCpu);
    EXPECT_EQ(arguments.stream() != nullptr, arguments.on_gpu());
    compute.copy(arguments.output<float>(0).data(), arguments.input<float>(0).data(), value_of(x).bytes());
  };
  return nn::launch({.name = "copy", .inputs = {x}, .outputs = {{x.shape()}}}, body)[0];
}

TEST_F(CustomOp, TheGuidesBackwardAgreesWithAutogradAndKeepsLess) {
  std::vector<std::vector<float>> gradients;
  for (const auto swiglu : {example::composed_swiglu, example::lean_swiglu}) {
    const Variable gate = leaf(random_floats(4096, 1));
    const Variable up = leaf(random_floats(4096, 2));
    const Variable loss = nn::sum(swiglu(gate, up) * 3);
    const int64_t live = context.device().pool(Use::kActivations).stats().live_bytes / value_of(gate).bytes();
    EXPECT_EQ(live, gradients.empty() ? 3 : 2);
    loss.backward();
    gradients.push_back(nn::concatenate(gate.grad(), up.grad()).to_vector());
  }
  EXPECT_TRUE(all_close(gradients[1], std::vector<double>(gradients[0].begin(), gradients[0].end()), 1e-5, 1e-5));
}

TEST_F(CustomOp, TheGuidesKernelRunsOnTheCpuAndRefusesAGpu) {
  const Variable x = leaf({8, -1});
  if (device_under_test() != DeviceChoice::kCpu) {
    EXPECT_TRUE(fails_with([&] { example::cube_root(x); }, {"no GPU kernel"}));
    return;
  }
  const Variable y = example::cube_root(x);
  nn::sum(y).backward(12);
  EXPECT_EQ(y.to_vector(), (std::vector<float>{2, -1}));
  EXPECT_EQ(x.grad().to_vector(), (std::vector<float>{1, 4}));
  EXPECT_EQ(example::cube_root(leaf({})).shape(), Shape{0});
}

TEST_F(CustomOp, BackwardRunsUnderForwardsAutocastAndItsGradientsAreCast) {
  const Variable x = leaf({1, 2});
  const Variable skipped = leaf({3});
  std::optional<nn::Autocast> autocast(std::in_place, context, kBf16);
  const Variable y = nn::custom_op(
      "dot", {Variable(), x, skipped}, [&] { return nn::matmul(x, x); },
      [=](const Variable& dy) {
        const Variable twice = nn::matmul(nn::unsqueeze(x, 1), nn::unsqueeze(dy, 0)) * 2;
        EXPECT_EQ(twice.dtype(), kBf16);
        EXPECT_FALSE(twice.requires_grad());
        return Variables{{}, twice, {}};
      });
  autocast.reset();
  y.backward();
  EXPECT_EQ(x.grad().dtype(), kFp32);
  EXPECT_EQ(x.grad().to_vector(), (std::vector<float>{2, 4}));
  EXPECT_FALSE(skipped.grad().defined());
}

TEST_F(CustomOp, AVeryLongChainThatCapturesItsInputsCanBeDropped) {
  const Variable x = leaf({1});
  Variable y = x;
  for (int i = 0; i < 100'000; ++i) {
    y = nn::custom_op(
        "identity", {y}, [&] { return y; }, [y](const Variable& dy) { return Variables{dy * y}; });
  }
  y = {};
  EXPECT_EQ(node_of(x).use_count(), 1);
}

TEST_F(CustomOp, MistakesNameTheOperationAndARemedy) {
  const Variable x = leaf({1, 2});
  const auto run = [&](const std::function<Variable()>& forward, const Variables& gradients) {
    nn::sum(nn::custom_op("mine", {x}, forward, [=](const Variable& /*dy*/) { return gradients; })).backward();
  };
  const auto same = [&] { return Variable(x); };
  EXPECT_TRUE(fails_with([&] { run(same, {x, x}); }, {"'mine'", "1 input(s)", "2 gradient(s)"}));
  EXPECT_TRUE(fails_with([&] { run(same, {leaf({1})}); }, {"'mine'", "[1] for input 0", "[2]", "sum_to_size"}));
  EXPECT_TRUE(fails_with([&] { run(same, {x > 0}); }, {"'mine'", "bool"}));
  EXPECT_TRUE(fails_with([&] { run([&] { return x > 0; }, {x}); }, {"'mine'", "must return"}));
  EXPECT_TRUE(fails_with([&] { run([&] { return x * leaf({1}); }, {x}); }, {"'mine'", "not among its inputs"}));
  EXPECT_TRUE(fails_with([&] { run([&] { return copy_by_kernel(leaf({1})); }, {x}); }, {"not among its inputs"}));
  EXPECT_TRUE(context.grad_enabled());

  EXPECT_TRUE(fails_with([&] { copy_by_kernel(x); }, {"'copy'", "custom_op", "detach"}));
  const nn::Kernel kernel{.name = "mine", .inputs = {nn::cast(nn::detach(x), kBf16)}, .outputs = {{{2}}}};
  using Arguments = const nn::KernelArguments&;
  EXPECT_TRUE(fails_with([&] { nn::launch(kernel, [](Arguments k) { k.input<float>(0); }); }, {"input 0", "bf16"}));
  EXPECT_TRUE(fails_with([&] { nn::launch(kernel, [](Arguments k) { k.output<uint16_t>(0); }); }, {"2 byte"}));
  EXPECT_TRUE(fails_with([&] { nn::launch(kernel, [](Arguments k) { k.output<float>(1); }); }, {"output 1", "only 1"}));
  EXPECT_TRUE(fails_with([&] { nn::launch(kernel, [&](Arguments /*k*/) { nn::exp(x); }); }, {"before launch"}));
}

TEST(DryCustomOp, ADryRunSkipsTheBodyAndCountsItsMemoryAndFlops) {
  DryBackend backend(Space::kDevice, Rates::of_gpu(true), 1);
  nn::Context context(backend);
  const Variable x = nn::zeros(context, {1024});
  Timeline& timeline = backend.device().timeline();
  timeline.set_recording(true);
  const Variables y = nn::launch({.name = "mine", .inputs = {x}, .outputs = {{{1 << 20}, kBf16}}, .flops = 1e9},
                                 [](const nn::KernelArguments& /*arguments*/) { ADD_FAILURE() << "the body ran"; });
  const std::vector<TimedSpan> spans = timeline.collect();
  ASSERT_EQ(spans.size(), 1U);
  EXPECT_EQ(spans[0].name, "mine");
  EXPECT_EQ(spans[0].work.flops, 1e9);
  EXPECT_GT(spans[0].end_ns, spans[0].begin_ns);
  EXPECT_EQ(spans[0].work.bytes, 4096 + (2 << 20));
  EXPECT_EQ(backend.device().pool(Use::kActivations).stats().live_bytes, 4096 + (2 << 20));
}

/// tanh(x * weight), and the sum of offset * x, either from autograd or with backward functions that read parameters.
struct Scaled : nn::Module {
  explicit Scaled(bool by_hand) : custom(by_hand) {}

  Variable forward(const Variable& x) const {
    if (!custom) return nn::tanh(x * weight) + nn::sum(offset * nn::detach(x));
    const auto activate = [&](Variables& saved) {
      saved = {copy_by_kernel(nn::tanh(x * weight))};
      return saved[0];
    };
    const auto activate_backward = [x, this](const Variable& dy, const Variables& saved) {
      const Variable inner = dy * (1 - saved[0] * saved[0]);
      return Variables{inner * copy_by_kernel(weight), nn::sum_to_size(inner * x, {5})};
    };
    const Variable y = nn::custom_op("activate", {x, weight}, activate, activate_backward);
    return y + nn::custom_op(
                   "dot", {offset}, [&] { return nn::sum(offset * nn::detach(x)); },
                   [x](const Variable& dy) { return Variables{nn::sum(x, 0) * dy}; });
  }

  bool custom;
  nn::Parameter weight = add_parameter("weight", {5}, Init::normal(1));
  nn::Parameter offset = add_parameter("offset", {5}, Init::normal(0.1F));
};

TEST(ShardedCustomOp, BackwardReadsRegatheredParametersAndRecomputedActivations) {
  run_ranks(3, [](const Rank& rank) {
    const auto train = [&](bool custom, bool checkpointed) {
      const auto build = [&] {
        const std::array blocks{nn::make<Scaled>(custom), nn::make<Scaled>(custom)};
        const auto net = chain(dense(5, 5), blocks[0], blocks[1], dense(5, 1));
        const auto shard = [=](nn::JobContext& context, const nn::ShardOptions& options) {
          for (const auto& block : blocks) nn::fully_shard(block, context, options);
          if (checkpointed) nn::checkpoint_activations(net, context);
        };
        return Model{net.shared(), shard, sum_of_outputs(net, {2, 5})};
      };
      return train_beside_reference(rank, build, {.steps = 2, .clip = 1});
    };
    const State by_hand = train(true, false);
    EXPECT_EQ(train(true, true), by_hand);
    for (const auto& [name, values] : train(false, false)) {
      EXPECT_TRUE(all_close(by_hand.at(name), std::vector<double>(values.begin(), values.end()), 1e-5, 1e-6)) << name;
    }
  });
}

}  // namespace
}  // namespace fsdp::test::custom
