// Ways to cut a model into units, and what can be seen of them.
#include <cmath>

#include "fsdp/nn/wrap.h"
#include "tests/nn/scenario.h"
#include "tests/support/spy.h"

namespace fsdp::test {
namespace {

using namespace nn;

std::vector<int64_t> shard_sizes(const Job& job) {
  std::vector<int64_t> sizes;
  for (const auto& shard : job.shard_metadata().shards) sizes.push_back(shard.numel);
  return sizes;
}

struct Watcher : Module {
  Variable forward(const Variable& x) {
    seen = {x.dtype(), static_cast<const Variable&>(layer->weight).dtype(),
            static_cast<const Variable&>(shift).dtype()};
    return sum(layer(x + shift) + shift);
  }

  Handle<Linear> layer = add_module<Linear>("layer", 5, 5);
  nn::Buffer shift = add_buffer("shift", {5}, {0.5, -1, 0.25, 2, 0});
  std::vector<DType> seen;
};

TEST(Precision, InputsParametersBuffersLossesAndReductionsHaveTheDTypesAskedFor) {
  struct Row {
    ShardOptions options;
    bool autocast;
    std::vector<DType> expected;  // Input, parameter, buffer, loss, reduction.
  };
  const std::vector<Row> rows{{{}, false, {kFp32, kFp32, kFp32, kFp32, kFp32}},
                              {{kMixed}, false, {kFp16, kFp16, kFp32, kFp32, kFp16}},
                              {{kMixed}, true, {kFp16, kFp16, kFp32, kFp32, kFp16}},
                              {{{kFp16, kFp16, kFp16}}, false, {kFp16, kFp16, kFp16, kFp16, kFp16}},
                              {{{kFp16, kFp16, kFp16}}, true, {kFp16, kFp16, kFp16, kFp32, kFp16}},
                              {{.inputs = kFp16}, true, {kFp16, kFp32, kFp32, kFp32, kFp32}},
                              {{{kFp16, kFp32, kFp16}}, false, {kFp16, kFp16, kFp16, kFp16, kFp32}},
                              {{{kFp16, kFp32}}, true, {kFp16, kFp16, kFp32, kFp32, kFp32}},
                              {{{kFp32, DType::kBFloat16}}, false, {kFp32, kFp32, kFp32, kFp32, DType::kBFloat16}},
                              {{{DType::kBFloat16, DType::kBFloat16}},
                               true,
                               {DType::kBFloat16, DType::kBFloat16, kFp32, kFp32, DType::kBFloat16}}};
  run_ranks(2, [&](const Rank& rank) {
    for (const Row& row : rows) {
      Spy spy(rank.communicator, rank.device().space());
      std::vector<DType> seen;
      const auto build = [&] {
        const auto net = make<Watcher>();
        return Model{net.shared(), {}, [&seen, net](const Batch& batch) {
                       Variable loss = net(batch.floats({2, 5}));
                       if (net->sharded()) (seen = net->seen).push_back(loss.dtype());
                       return loss;
                     }};
      };
      train_beside_reference(
          {rank.backend, spy}, build,
          {.steps = 1, .shard = row.options, .autocast = row.autocast ? std::optional(kFp16) : std::nullopt});
      seen.push_back(spy.take(Operation::kReduceScatter).at(0).dtype);
      EXPECT_EQ(seen, row.expected);
    }
  });
}

TEST(Precision, AUnitStaysInFp32InsideAHalfPrecisionModel) {
  run_ranks(2, [](const Rank& rank) {
    Job job = open_job(rank);
    JobContext context(job);
    const auto wide = make<Watcher>();
    const auto net = chain(dense(5, 5), wide);
    fully_shard(wide, context, {.outputs = kFp16});
    fully_shard(net, context, {kMixed});
    const Variable loss = net(Batch{context}.floats({2, 5}));
    loss.backward();
    EXPECT_EQ(wide->seen, std::vector(3, kFp32));
    EXPECT_EQ(loss.dtype(), kFp16);
    EXPECT_EQ(gradients_of(job).at("1.layer.bias"), std::vector(5, 2.0F));
  });
}

TEST(Precision, DividingBeforeFp16TravelsKeepsItFromOverflowing) {
  const std::vector<std::pair<int, DivideFactors>> table{{1, {1, 1}}, {2, {2, 1}},   {3, {2, 1.5}},
                                                         {4, {2, 2}}, {6, {4, 1.5}}, {8, {4, 2}}};
  for (const auto& [ranks, factors] : table) EXPECT_EQ(DivideFactors::mean(ranks), factors) << ranks;
  run_ranks(2, [](const Rank& rank) {
    Job job = open_job(rank);
    JobContext context(job);
    const auto net = chain(dense(1, 1));
    fully_shard(*net->children()[0], context, {{kFp32, kFp16}});
    fully_shard(net, context);
    const auto bias_gradient = [&] {
      job.zero_grad();
      sum(net(Batch{context}.floats({1, 1}))).backward(98304);
      return gradients_of(job).at("0.bias").front();
    };
    EXPECT_EQ(bias_gradient(), 98304);
    set_gradient_divide_factors(net, {1, 2});
    EXPECT_TRUE(std::isinf(bias_gradient()));
    set_gradient_divide_factors(net, {4, 2});
    EXPECT_EQ(bias_gradient(), 98304 / 4);
  });
}

TEST(Structure, ShardsKeepTheirSizesThroughTrainingAndEvaluation) {
  run_ranks(2, [](const Rank& rank) {
    for_all_flags(5, [&](const std::vector<bool>& on) {
      const bool flatten = on[0], mixed = on[1], autocast = on[2], half_input = on[3], around = on[4];
      if (half_input && !mixed && !autocast) return;
      const auto build = [&] {
        const auto inner = dense(3, 3);
        const auto net = chain(dense(3, 3), inner, dense(3, 3));
        const auto shard = [=](JobContext& context, const ShardOptions& options) {
          if (!around) checkpoint_activations(inner, context);
          fully_shard(inner, context, options);
          if (around) checkpoint_activations(inner, context);
        };
        return Model{net.shared(), shard, sum_of_outputs(net, {2, 3})};
      };
      const std::vector<int64_t> sizes = flatten ? std::vector<int64_t>{6, 12} : std::vector<int64_t>{5, 2, 5, 2, 5, 2};
      int observed = 0;
      const auto observe = [&](JobContext& context, const Model& model) {
        EXPECT_EQ(shard_sizes(context.job()), sizes);
        if (++observed != 3) return;  // Between the two steps.
        const NoGrad no_grad(context);
        EXPECT_FALSE(model.loss({context}).requires_grad());
        EXPECT_EQ(shard_sizes(context.job()), sizes);
      };
      train_beside_reference(rank, build,
                             {.steps = 2,
                              .rule = Sgd{.lr = 0.001, .momentum = 0.9},
                              .job = {.alignment = 1},
                              .shard = {.precision = mixed ? kMixed : Precision(), .flatten = flatten},
                              .autocast = autocast ? std::optional(kFp16) : std::nullopt,
                              .inputs = half_input ? kFp16 : kFp32,
                              .observe = observe});
    });
  });
}

struct Repeating : Module {
  Variable forward(const Variable& x) const {
    const Variable first = inner(x);
    return outer(first + inner(x));
  }

  Handle<Linear> inner = add_module<Linear>("inner", 4, 4);
  Handle<Linear> outer = add_module<Linear>("outer", 4, 5);
};

TEST(Structure, AUnitRunsTwiceInOneForward) {
  run_ranks(2, [](const Rank& rank) {
    for_all_flags(3, [&](const std::vector<bool>& on) {
      const auto build = [] {
        const auto net = make<Repeating>();
        return Model{
            net.shared(),
            [net](JobContext& context, const ShardOptions& options) { fully_shard(net->inner, context, options); },
            [net](const Batch& batch) {
              return sum(net(batch.floats({64, 4}))) * (1.0F / 64);
            }};
      };
      train_beside_reference(rank, build,
                             {.job = {.bucket_cap_bytes = on[2] ? 1 << 20 : 0},
                              .shard = {.precision = on[1] ? kMixed : Precision(), .flatten = on[0]}});
    });
  });
}

TEST(Structure, ShardsMayBeUnevenOrPurePadding) {
  const std::vector<int64_t> sizes{5, 3, 3, 2, 2, 2, 2};
  for (int ranks = 2; ranks <= 8; ++ranks) {
    run_ranks(ranks, [&](const Rank& rank) {
      for_all_flags(2, [&](const std::vector<bool>& on) {
        Training training{
            .steps = 2, .job = {.alignment = 1}, .shard = {.precision = {on[1] ? kFp16 : kFp32}, .flatten = on[0]}};
        training.observe = [&](JobContext& context, const Model& model) {
          EXPECT_EQ(shard_sizes(context.job()), std::vector{sizes[ranks - 2]});
          const FullParams full = summon_full_params(*model.root);
          EXPECT_EQ(full["weight"].shape(), Shape({3, 3}));
        };
        train_beside_reference(
            rank,
            [] {
              const auto net = dense(3, 3, false);
              return Model{net.shared(), {}, sum_of_outputs(net, {1, 3})};
            },
            training);
        if (on[1]) return;
        training.observe = nullptr;
        train_beside_reference(
            rank,
            [] {
              const auto net = chain();
              const std::array widths{3, 3, 4, 5, 4, 3, 1, 1};
              for (size_t i = 1; i < widths.size(); ++i) net->append(dense(widths[i - 1], widths[i], false));
              return Model{net.shared(), {}, sum_of_outputs(net, {1, 3})};
            },
            training);
      });
    });
  }
}

TEST(Summon, ShowsMasterWeightsAndKeepsOrDiscardsEdits) {
  for (const int32_t offload : {FSDP_OFFLOAD_NONE, FSDP_OFFLOAD_HOST, FSDP_OFFLOAD_DISK}) {
    run_ranks(3, [&](const Rank& rank) {
      Job job = open_job(rank, {.offload = offload, .alignment = 1});
      JobContext context(job);
      const auto inner = dense(3, 3, false);
      const auto net = chain(inner, dense(3, 1, false));
      fully_shard(inner, context, {kMixed});
      fully_shard(net, context, {kMixed});
      const Variable x(context, std::vector{1.0F, 0.0F, 0.0F}, {1, 3});
      const State before = weights_of(job);
      Variable escaped;
      {
        const FullParams full = summon_full_params(net, {.writeback = false});
        EXPECT_TRUE(same_bits((escaped = full["0.weight"]).to_vector(), before.at("0.weight")));
        full[inner->weight].assign(7);
        EXPECT_EQ(full[inner->weight].to_vector(), std::vector(9, 7.0F));
        EXPECT_TRUE(
            fails_with([&] { full["0.weight"].assign(transpose(slice(x, 0, 2, 1), 0, 1)); }, {"[2, 1]", "[3, 3]"}));
        EXPECT_EQ(training_state(inner), TrainingState::kSummoned);
        EXPECT_TRUE(fails_with([&] { net(x); }, {"unit root", "summoned"}));
        EXPECT_TRUE(fails_with([&] { const FullParams again = summon_full_params(net); }, {"summoned"}));
      }
      EXPECT_TRUE(fails_with([&] { escaped.to_vector(); }, {"'0.weight'", "after the scope"}));
      EXPECT_TRUE(states_identical(weights_of(job), before));
      net(x);  // Leaves the root gathered, with weights that are about to be stale.
      {
        const FullParams full = summon_full_params(net);
        for (const std::string& name : full.names()) full[name].assign(job.rank() + 1);
      }
      EXPECT_EQ(weights_of(job).at("0.weight"), std::vector<float>({1, 1, 1, 2, 2, 2, 3, 3, 3}));
      EXPECT_EQ(net(x).item(), 1 * 1 + 2 * 2 + 3 * 3);
      EXPECT_EQ(summon_full_params(net, {.recurse = Recurse::kNo}).names().size(), 1);
    });
  }
}

struct Unpacking : Module {
  Variable forward(const std::vector<Variable>& list) const { return layer(list.at(0)); }
  Variable forward(const std::map<std::string, Variable>& map) const { return layer(map.at("in")); }
  std::pair<Variable, int> forward(const std::tuple<int, std::optional<std::vector<Variable>>>& nest) const {
    return {forward(std::get<1>(nest).value_or(std::vector<Variable>())), std::get<0>(nest)};
  }

  Handle<Linear> layer = add_module<Linear>("layer", 4, 4);
};

TEST(Structure, CastsReachIntoContainersInOneJobAfterAnother) {
  for (int container = 0; container < 3; ++container) {
    for (const Precision precision : {Precision(), kMixed}) {
      const auto build = [container] {
        const auto net = make<Unpacking>();
        return Model{net.shared(), {}, [=](const Batch& batch) {
                       const std::vector list{batch.floats({64, 4})};
                       const Variable y = container == 0   ? net(list)
                                          : container == 1 ? net(std::map<std::string, Variable>{{"in", list[0]}})
                                                           : net(std::tuple(3, std::optional(list))).first;
                       EXPECT_EQ(list[0].dtype(), batch.dtype);
                       return sum(y);
                     }};
      };
      run_ranks(1, [&](const Rank& rank) { train_beside_reference(rank, build, {.steps = 5, .shard = {precision}}); });
    }
  }
}

TEST(Structure, ASecondRootTakesOverAShardedModule) {
  for (const int ranks : {1, 2}) {
    run_ranks(ranks, [](const Rank& rank) {
      for_all_flags(2, [&](const std::vector<bool>& on) {
        const ShardOptions options{.precision = on[1] ? kMixed : Precision(), .flatten = on[0]};
        Job job = open_job(rank);
        JobContext context(job);
        const auto inner = dense(5, 5);
        auto root = chain(inner);
        fully_shard(inner, context, options);
        fully_shard(root, context, options);
        job.add_optimizer(Sgd{.lr = 0.1});
        const Variable x = Batch{context, rank.index()}.floats({1, 5});
        for (int step = 0; step < 3; ++step) {
          sum(root(x)).backward();
          job.step();
          job.zero_grad();
        }
        const std::vector<float> before = root(x).to_vector();  // A forward without backward.
        const std::vector<int64_t> sizes = shard_sizes(context.job());
        const State weights = weights_of(job);

        root = chain(chain(inner));
        fully_shard(root, context, options);
        EXPECT_TRUE(same_bits(root(x).to_vector(), before));
        EXPECT_EQ(shard_sizes(context.job()), sizes);
        EXPECT_EQ(weights_of(job).at("0.0.weight"), weights.at("0.weight"));
        sum(root(x)).backward();
        job.step();
        EXPECT_NEAR(weights_of(job).at("0.0.bias")[0], weights.at("0.bias")[0] - 0.1, 1e-6);
      });
    });
  }
}

/// Calls `note` in forward and in backward.
struct Probe : Module {
  Variable forward(const Variable& x) const {
    note();
    return record(value_of(x), {x}, [this](const Gradients& d) {
      note();
      d.give(0, d.of_output);
    });
  }

  std::function<void()> note;
};

TEST(Structure, UnitsPassThroughTheirTrainingStates) {
  using enum TrainingState;
  run_ranks(2, [](const Rank& rank) {
    Job job = open_job(rank);
    JobContext context(job);
    const auto outside = make<Probe>(), inside = make<Probe>();
    const auto trained = chain(dense(2, 2), inside), frozen = chain(dense(2, 2));
    const auto net = chain(dense(2, 2), outside, trained, frozen);
    std::ranges::for_each(frozen->parameters(), &Parameter::freeze);
    for (const auto& module : {trained, frozen, net}) fully_shard(module, context);
    std::vector<std::vector<TrainingState>> seen;
    outside->note = inside->note = [&] {
      seen.push_back({training_state(net), training_state(trained), training_state(frozen)});
    };
    const Variable loss = sum(net(Batch{context}.floats({1, 2})));
    inside->note();
    loss.backward();
    inside->note();
    const decltype(seen) expected{{kForward, kIdle, kIdle},
                                  {kForward, kForward, kIdle},
                                  {kIdle, kIdle, kIdle},
                                  {kBackwardPre, kBackwardPre, kBackwardPre},
                                  {kBackwardPre, kBackwardPost, kBackwardPre},
                                  {kIdle, kIdle, kIdle}};
    EXPECT_EQ(seen, expected);
    EXPECT_TRUE(fails_with([&] { assert_state(trained, kForward); }, {"unit 2", "in forward", "idle"}));
  });
}

/// Wants to stay unflattened.
struct Tagged : Linear {
  using Linear::Linear;
  void adjust(ShardOptions& options) const override {
    options.flatten = false;
    options.precision = {};
  }
};

struct SelfWrapping : Module {
  explicit SelfWrapping(JobContext& context)
      : plain(wrap(add_module<Linear>("plain", 2, 2), context)),
        tagged(wrap(add_module<Tagged>("tagged", 2, 2), context)),
        told(wrap(add_module<Tagged>("told", 2, 2), context, [](ShardOptions& options) { options.flatten = true; })) {}

  Handle<Linear> plain, tagged, told;
};

std::vector<std::string> labels(const Job& job) {
  std::vector<std::string> found;
  for (const auto& shard : job.shard_metadata().shards) found.push_back(shard.label);
  return found;
}

TEST(Wrap, AScopeGivesDefaultsThatAModuleAndThenACallOverride) {
  run_ranks(2, [](const Rank& rank) {
    Job job = open_job(rank);
    JobContext context(job);
    EXPECT_FALSE(make<SelfWrapping>(context)->plain->sharded());
    WrapScope scope(context, {kMixed});
    EXPECT_TRUE(fails_with([&] { const WrapScope inner(context, {}); }, {"do not nest"}));
    const auto net = wrap(make<SelfWrapping>(context), context);
    scope.shard();
    EXPECT_EQ(labels(context.job()), std::vector<std::string>({"unit plain", "unit tagged, tagged.weight",
                                                               "unit tagged, tagged.bias", "unit told"}));
    EXPECT_TRUE(net->sharded());
    EXPECT_EQ(static_cast<const Variable&>(net->plain->weight).dtype(), kFp16);
    EXPECT_EQ(static_cast<const Variable&>(net->told->weight).dtype(), kFp32);
  });
}

template <Module::Wrapping kWrapping>
struct Holder : Sequential {
  using Sequential::Sequential;
  Wrapping wrapping() const override { return kWrapping; }
};

TEST(Wrap, APolicyChoosesUnitsFromTheLeavesUp) {
  const auto build = [] {
    return chain(chain(dense(6, 6), dense(2, 2)), chain(dense(4, 4), dense(4, 4)),
                 make<Holder<Module::Wrapping::kNotItself>>(dense(4, 4), dense(4, 4)),
                 make<Holder<Module::Wrapping::kWhole>>(dense(6, 6)));
  };
  run_ranks(2, [&](const Rank& rank) {
    const auto units_by = [&](const WrapPolicy& policy) {
      Job job = open_job(rank);
      JobContext context(job);
      const auto net = build();
      auto_wrap(net, context, policy);
      EXPECT_TRUE(fails_with([&] { auto_wrap(net, context, policy); }, {"'root' is sharded already"}));
      return labels(context.job());
    };
    using Labels = std::vector<std::string>;
    EXPECT_EQ(units_by(by_size(40)), Labels({"unit 0.0", "unit 1", "unit 3", "unit root"}));
    EXPECT_EQ(units_by(by_size()), Labels({"unit root"}));
    EXPECT_EQ(units_by(by_type<Sequential, Dropout>()), Labels({"unit 0", "unit 1", "unit 3", "unit root"}));
  });
}

}  // namespace
}  // namespace fsdp::test
