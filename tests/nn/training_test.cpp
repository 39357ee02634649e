// Whole models, with the engine's features in combination.
#include <numeric>
#include <random>

#include "fsdp/nn/batch_norm.h"
#include "nn/module_access.h"
#include "tests/nn/scenario.h"

namespace fsdp::test {
namespace {

using namespace nn;

enum class Recompute : uint8_t { kNo, kInside, kAround };

void make_unit(Module& module, JobContext& context, const ShardOptions& options, Recompute recompute) {
  if (recompute == Recompute::kInside) checkpoint_activations(module, context, {.offload_inputs = true});
  fully_shard(module, context, options);
  if (recompute == Recompute::kAround) checkpoint_activations(module, context);
}

struct Layer : Module {
  Variable forward(const Variable& input) const {
    const Variable x = norm(input + drop(out(causal_attention(qkv(input), 8, drop->probability()))));
    return x + drop(down(relu(up(x))));
  }

  Handle<Linear> qkv = add_module<Linear>("qkv", 16, 48);
  Handle<Linear> out = add_module<Linear>("out", 16, 16);
  Handle<LayerNorm> norm = add_module<LayerNorm>("norm", 16);
  Handle<Linear> up = add_module<Linear>("up", 16, 8);
  Handle<Linear> down = add_module<Linear>("down", 8, 16);
  Handle<Dropout> drop = add_module<Dropout>("drop", 0.1F);
};

enum class Adapters : uint8_t { kNone, kLora, kOverBf16, kOverNf4 };

struct TransformerOptions {
  int layers = 4;
  bool tied = true;
  bool frozen = false;
  Recompute recompute = Recompute::kNo;
  Adapters adapters = Adapters::kNone;
};

struct Transformer : Module {
  explicit Transformer(const TransformerOptions& options)
      : layers(add_modules<Layer>("layers", options.layers)),
        head(options.tied ? add_module<Linear>("head", table->weight) : add_module<Linear>("head", 16, 23)) {
    add_parameter("unused", {3}, Init::normal(1));
    if (!options.frozen) return;
    std::ranges::for_each(layers[0]->parameters(), &Parameter::freeze);
    layers[1]->qkv->weight.freeze();
  }

  Variable forward(const Variable& tokens) const {
    Variable x = table(tokens);
    x = x + table(offsets);
    x = norm(cast(x + shift, x.dtype()));  // The buffer is fp32, and the reference casts no inputs of inner units.
    for (const auto& layer : layers) x = layer(x);
    return head(x);
  }

  Handle<Embedding> table = add_module<Embedding>("table", 23, 16, Init::normal(0.3F));
  nn::Buffer offsets = add_buffer("offsets", {6}, {3, 1, 4, 1, 5, 9}, DType::kInt32);
  nn::Buffer shift = add_buffer("shift", {16}, std::vector(16, 0.125));
  Handle<BatchNorm> norm = add_module<BatchNorm>("norm", 16);
  std::vector<Handle<Layer>> layers;
  Handle<Linear> head;
};

std::function<Model()> transformer(const TransformerOptions& options) {
  return [options] {
    const auto net = make<Transformer>(options);
    if (options.adapters != Adapters::kNone) nn::add_lora(net, {.rank = 3, .dropout = 0.1F});
    if (options.adapters == Adapters::kOverNf4) nn::quantize(net);
    for (const Parameter& each : net->parameters()) {
      if (options.adapters == Adapters::kOverBf16) nn::ModuleAccess::storage(each).exact = WeightFormat::kBFloat16;
    }
    const auto shard = [=](JobContext& context, const ShardOptions& shard_options) {
      fully_shard(net->table, context, shard_options);
      for (const auto& layer : net->layers) make_unit(layer, context, shard_options, options.recompute);
      fully_shard(net->head, context, shard_options);
    };
    return Model{net.shared(), shard, [net](const Batch& batch) {
                   const Variable logits = net(batch.ids({2, 6}, 23));
                   return cross_entropy_sum(logits, batch.ids({2, 6}, 23, 1));
                 }};
  };
}

Model nested_layers() {
  const auto innermost = dense(4, 16), last = dense(16, 4);
  const auto inner = chain(innermost, dense(16, 16));
  const auto net = chain(dense(8, 4), inner, last, dense(4, 8));
  const auto shard = [=](JobContext& context, const ShardOptions& options) {
    fully_shard(innermost, context, options);
    fully_shard(inner, context, options);
    fully_shard(last, context, options);
  };
  return {net.shared(), shard, sum_of_outputs(net, {4, 8})};
}

std::function<Model()> a_unit_for_each_layer(Recompute recompute) {
  return [recompute] {
    const auto net = chain(dense(8, 4), dense(4, 16), dense(16, 4), dense(4, 8));
    const auto shard = [=](JobContext& context, const ShardOptions& options) {
      for (const auto& layer : net->children()) make_unit(*layer, context, options, recompute);
    };
    return Model{net.shared(), shard, sum_of_outputs(net, {4, 8})};
  };
}

/// Every combination if `all`, or else a few that have each setting of each flag.
void check_parity(int ranks, bool all) {
  run_ranks(ranks, [all](const Rank& rank) {
    int turn = 0;
    for_all_flags(3, [&](const std::vector<bool>& on) {
      if (!all && (on[0] != on[1]) != on[2]) return;
      Training training{.steps = 2, .rule = Sgd{.lr = 0.01, .momentum = 0.9}, .clip = 0.3F};
      training.shard = {.reshard_after_forward = on[0], .flatten = on[2]};
      if (on[1]) {
        training.shard.inputs = training.autocast = kFp16;
        training.loss_scale = 128;
      }
      const std::array models{std::function(nested_layers), a_unit_for_each_layer(Recompute::kNo),
                              a_unit_for_each_layer(Recompute::kInside), transformer({.layers = all ? 4 : 1})};
      for (const auto& model : models) {
        for (int norms = 0; norms < (all ? 3 : 1); ++norms) {
          training.norm = std::array{Norm::kTwo, Norm::kOne, Norm::kMax}[turn++ % 3];
          train_beside_reference(rank, model, training);
        }
      }
    });
  });
}

TEST(Training, MatchesDataParallelismOnOneRank) { check_parity(1, false); }
TEST(Training, MatchesDataParallelismOnTwoRanks) { check_parity(2, false); }

TEST(SlowTraining, MatchesDataParallelismInEveryCombination) {
  for (const int ranks : {1, 2, 4, 8}) check_parity(ranks, true);
}

TEST(Training, EvaluatesWithShardsOffloaded) {
  run_ranks(2, [](const Rank& rank) {
    for (const int32_t offload : {FSDP_OFFLOAD_HOST, FSDP_OFFLOAD_DISK}) {
      for_all_flags(2, [&](const std::vector<bool>& on) {
        Training training{.steps = 1, .job = {.offload = offload}, .evaluating = true};
        training.shard = {.precision = on[1] ? kMixed : Precision(), .flatten = on[0]};
        training.observe = [](JobContext& context, const Model& /*model*/) {
          EXPECT_EQ(context.job().shard_metadata().buffers,
                    std::vector<std::string>(
                        {"offsets", "shift", "norm.running_mean", "norm.running_var", "norm.num_batches_tracked"}));
        };
        train_beside_reference(rank, transformer({.layers = 1}), training);
      });
    }
  });
}

struct TiedLoss : Module {
  explicit TiedLoss(const Parameter& tied) : weight(add_parameter("weight", tied)) {}

  Variable forward(const Variable& x, const Variable& targets) const {
    return cross_entropy_sum(linear(x, weight), targets);
  }

  Parameter weight;
};

struct TiedUnits : Module {
  TiedUnits(int64_t vocabulary, int64_t width)
      : table(add_module<Embedding>("table", vocabulary, width, Init::normal(0.05F))),
        middle(adopt("middle", chain(make<LayerNorm>(width), dense(width, width), make<LayerNorm>(width)))) {}

  Variable forward(const Variable& tokens, const Variable& targets) const {
    return loss(middle(table(tokens)), targets);
  }

  Handle<Embedding> table;
  Handle<Sequential> middle;
  Handle<TiedLoss> loss = add_module<TiedLoss>("loss", table->weight);
};

void check_tied_units(int32_t vocabulary, int64_t width) {
  run_ranks(2, [=](const Rank& rank) {
    for (const std::optional<bool> flat_middle : {std::optional<bool>(), std::optional(true), std::optional(false)}) {
      const auto build = [=] {
        const auto net = make<TiedUnits>(vocabulary, width);
        const auto shard = [=](JobContext& context, const ShardOptions& /*options*/) {
          fully_shard(net->table, context, {.precision = kMixed, .flatten = false});
          if (flat_middle) fully_shard(net->middle, context, {.precision = kMixed, .flatten = *flat_middle});
          fully_shard(net->loss, context, {.precision = kMixed, .flatten = false});
        };
        return Model{net.shared(), shard, [=](const Batch& batch) {
                       const Variable tokens = batch.ids({2, 16}, vocabulary);
                       return net(tokens, batch.ids({2, 16}, vocabulary, 1));
                     }};
      };
      train_beside_reference(rank, build, {.shard = {kMixed}});

      Job job = open_job(rank);
      JobContext context(job);
      const Model model = build();
      model.shard_inside(context, {});
      fully_shard(*model.root, context, {kMixed});
      const float first = model.loss({context}).item();
      for (int pass = 0; pass < 10; ++pass) {
        std::optional<NoGrad> no_grad;
        if (pass >= 5) no_grad.emplace(context);
        EXPECT_EQ(model.loss({context}).item(), first);
      }

      job.add_optimizer(Sgd{.lr = 0.01, .momentum = 0.9});
      for (int step = 0; step < 3; ++step) {
        model.loss({context, rank.index(), step}).backward();
        job.step();
      }
      const StateDict state = job.full_state_dict(StateOf::kOptimizer, GatherTo::kRankZero);
      EXPECT_EQ(state.size(), rank.index() == 0 ? 2 * 7 : 0);  // A count and a velocity for each.
      if (rank.index() == 0) {
        EXPECT_EQ(state.at("table.weight/momentum_buffer").numel(), vocabulary * width);
        EXPECT_EQ(state.at("middle.1.bias/step").values<int64_t>()[0], 3);
      }
    }
  });
}

TEST(Training, AnEmbeddingIsTiedToALossInAnotherUnit) { check_tied_units(41, 16); }
TEST(SlowHostTraining, ALargeEmbeddingIsTiedToALossInAnotherUnit) { check_tied_units(10240, 1024); }

Model nested_checkpoints(int64_t width, int64_t batch_size) {
  const auto square = [width] { return dense(width, width); };
  const auto innermost = square();
  const auto first_gelu = make<Gelu>(), second_gelu = make<Gelu>();
  const auto inner = chain(square(), square(), innermost, first_gelu, square());
  const auto net = chain(square(), inner, second_gelu, make<LayerNorm>(width, 1e-7F), dense(width, 64));
  const auto shard = [=](JobContext& context, const ShardOptions& options) {
    for (const auto& gelu : {first_gelu, second_gelu}) checkpoint_activations(gelu, context, {.offload_inputs = true});
    make_unit(innermost, context, options, Recompute::kInside);
    make_unit(inner, context, options, Recompute::kInside);
  };
  return {net.shared(), shard, [=](const Batch& batch) {
            const Variable y = net(batch.floats({batch_size, width}));
            const Variable target = Batch{batch.context, batch.rank, batch.step}.floats({batch_size, 64}, 1);
            return squared_error_sum(y, target) * (1.0F / static_cast<float>(batch_size * 64));
          }};
}

void check_nested_checkpoints(int64_t width, int64_t batch_size, int steps, const std::vector<int64_t>& shard_sizes) {
  run_ranks(8, [&](const Rank& rank) {
    Training training{.steps = steps, .rule = AdamW{1e-4, 0.9, 0.99, 1e-7, 0.01}, .clip = 1, .loss_scale = 1024};
    training.job.alignment = 1;
    training.shard = {.precision = kMixed, .reshard_after_forward = false};
    training.observe = [&](JobContext& context, const Model& /*model*/) {
      std::vector<int64_t> sizes;
      for (const auto& shard : context.job().shard_metadata().shards) sizes.insert(sizes.begin(), shard.numel);
      EXPECT_EQ(sizes, shard_sizes);
    };
    train_beside_reference(
        rank, [=] { return nested_checkpoints(width, batch_size); }, training);
  });
}

TEST(Training, CheckpointsAndUnitsNestWithTheirInputsOffloaded) { check_nested_checkpoints(8, 3, 2, {83, 27, 9}); }
TEST(SlowTraining, WideCheckpointsAndUnitsNest) { check_nested_checkpoints(200, 32, 2, {6683, 15075, 5025}); }
TEST(SlowHostTraining, WideCheckpointsAndUnitsNestForAThousandSteps) {
  check_nested_checkpoints(200, 32, 1000, {6683, 15075, 5025});
}

/// A level for each factor.
using Setting = std::vector<int>;

/// Seeded and greedy: each new setting is the best of some random ones at covering pairs of levels not yet seen.
std::vector<Setting> cover_all_pairs(const std::vector<int>& levels,
                                     const std::function<bool(const Setting&)>& possible) {
  using Pair = std::array<int, 4>;
  const auto pairs_in = [](const Setting& setting) {
    std::vector<Pair> pairs;
    for (int a = 0; a < std::ssize(setting); ++a) {
      for (int b = 0; b < a; ++b) pairs.push_back({a, setting[a], b, setting[b]});
    }
    return pairs;
  };
  std::mt19937 generator(2024);
  std::vector<Setting> candidates;
  std::set<Pair> unseen;
  while (candidates.size() < 300) {
    Setting setting;
    for (const int count : levels) setting.push_back(static_cast<int>(generator() % count));
    if (!possible(setting)) continue;
    for (const Pair& pair : pairs_in(setting)) unseen.insert(pair);
    candidates.push_back(setting);
  }
  // The candidates leave out only a shard size of 2 on 1 and on 3 ranks.
  const int all = std::accumulate(levels.begin(), levels.end(), 0);
  EXPECT_EQ(unseen.size(), (all * all - std::inner_product(levels.begin(), levels.end(), levels.begin(), 0)) / 2 - 2);

  std::vector<Setting> chosen;
  while (!unseen.empty()) {
    std::vector<int64_t> gains;
    gains.reserve(candidates.size());
    for (const Setting& each : candidates) {
      gains.push_back(std::ranges::count_if(pairs_in(each), [&](const Pair& pair) { return unseen.contains(pair); }));
    }
    chosen.push_back(candidates[std::ranges::max_element(gains) - gains.begin()]);
    for (const Pair& pair : pairs_in(chosen.back())) unseen.erase(pair);
  }
  return chosen;
}

TEST(Training, AllPairsOfSettingsMatchOneProcessAndMemorySavingsChangeNoBit) {
  enum Factor {
    kRanks,
    kShardSize,
    kAccumulation,
    kOffload,
    kRecompute,
    kPrecision,
    kFlatten,
    kReshard,
    kTied,
    kFrozen,
    kClipping,
    kBucketCap,
    kBackground,
    kAdapters,
    kMuon
  };
  const auto possible = [](const Setting& level) { return level[kShardSize] < 2 || level[kRanks] % 2 == 1; };
  for (const Setting& level : cover_all_pairs({4, 3, 4, 3, 3, 4, 2, 2, 2, 2, 4, 2, 2, 4, 2}, possible)) {
    const auto train = [&](const Rank& rank) {
      SCOPED_TRACE("setting " + testing::PrintToString(level));
      Training training{.steps = 2, .micro_batches = level[kAccumulation] == 0 ? 1 : 2, .rule = AdamW{.lr = 0.01}};
      training.sync = std::array{Sync::kAll, Sync::kAll, Sync::kShardGroup, Sync::kNone}[level[kAccumulation]];
      training.job.shard_size = level[kShardSize];
      training.shard.precision =
          std::array<Precision, 4>{{{}, {kBf16, kBf16}, {kFp16, kFp32}, {kFp32, kBf16}}}[level[kPrecision]];
      training.loss_scale = training.shard.precision.parameters == kFp16 ? 16 : 1;
      training.shard.flatten = level[kFlatten] != 0;
      if (level[kClipping] != 0) {
        training.clip = 0.5;
        training.norm = static_cast<Norm>(level[kClipping] - 1);
      }
      TransformerOptions model{.layers = 2, .tied = level[kTied] != 0, .frozen = level[kFrozen] != 0};
      model.adapters = static_cast<Adapters>(level[kAdapters]);
      if (level[kMuon] != 0) training.muon = Muon{.lr = 0.01};
      const bool on_cpu = device_under_test() == DeviceChoice::kCpu;
      const State plain = on_cpu ? train_beside_reference(rank, transformer(model), training) : State();

      training.job.offload = level[kOffload];
      training.disk_chunk_numel = 256;
      training.job.bucket_cap_bytes = level[kBucketCap] * 4096;
      training.shard.reshard_after_forward = level[kReshard] != 0;
      model.recompute = static_cast<Recompute>(level[kRecompute]);
      const State saving = train_beside_reference(rank, transformer(model), training);
      if (on_cpu) {
        EXPECT_TRUE(states_identical(saving, plain));
      }
    };
    run_ranks(level[kRanks] + 1, train, level[kBackground] != 0);
  }
}

TEST(Training, TwoHalvesOfAJobShardTheirOwnModels) {
  run_ranks(4, [](const Rank& rank) {
    const int half = rank.index() % 2;
    const auto group = rank.communicator.split(half, rank.index());
    train_beside_reference({rank.backend, *group}, half == 0 ? nested_layers : a_unit_for_each_layer(Recompute::kNo),
                           {.steps = 2 + half, .rule = Sgd{.lr = 0.01}});
  });
}

}  // namespace
}  // namespace fsdp::test
