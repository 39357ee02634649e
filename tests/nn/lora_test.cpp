// LoRA on a model of one's own, and frozen weights in their formats.
#include "nn/lora.h"

#include <bit>

#include "fsdp/nn.h"
#include "nn/module_access.h"
#include "sharding/checkpoint/checkpoint.h"
#include "sharding/offloader.h"
#include "tests/support/jobs.h"

namespace fsdp::test {
namespace {

constexpr int64_t kTunedWidth = 19, kTunedClasses = 29, kTunedRows = 21;

struct TunedBlock : nn::Module {
  nn::Handle<nn::Linear> up = add_module<nn::Linear>("up", kTunedWidth, 37);
  nn::Handle<nn::Linear> down =
      add_module<nn::Linear>("down", 37, kTunedWidth, nn::LinearOptions{.layout = nn::WeightLayout::kInOut});

  nn::Variable forward(const nn::Variable& x) const { return down(up(x, Activation::kGelu), x); }
};

struct TunedNet : nn::Module {
  std::vector<nn::Handle<TunedBlock>> blocks = add_modules<TunedBlock>("blocks", 2);
  nn::Handle<nn::Linear> head = add_module<nn::Linear>("head", kTunedWidth, kTunedClasses);

  nn::Variable forward(nn::Variable x, const nn::Targets& targets) const {
    for (const auto& block : blocks) x = block(x);
    return head(x, targets, nn::HeadOptions{.chunk_bytes = 1});
  }
};

/// Gives the model first values as a file in bf16 would, and says so if they may be `narrowed`.
nn::Handle<TunedNet> pretrained_net(bool narrowed = true, uint64_t seed = 0) {
  const auto net = nn::make<TunedNet>();
  for (const nn::Parameter& parameter : net->parameters()) {
    std::vector<float> values = random_floats(parameter.shape().numel(), ++seed, 0.3F);
    for (float& value : values) value = std::bit_cast<float>(std::bit_cast<uint32_t>(value) & 0xffff0000);
    const auto read = [values](int64_t first, const Tensor& to) {
      std::copy_n(&values[first], to.numel(), to.values<float>().begin());
    };
    nn::ModuleAccess::set_first_values(parameter, {read});
    if (narrowed) nn::ModuleAccess::storage(parameter).exact = WeightFormat::kBFloat16;
  }
  return net;
}

struct Tuning {
  Tuning(Job& its_job, nn::Handle<TunedNet> model, DType dtype = DType::kFloat32)
      : job(its_job), net(std::move(model)) {
    for (const auto& block : net->blocks) nn::fully_shard(block, context, {.precision = {dtype}});
    nn::fully_shard(net, context, {.precision = {dtype}});
    job.add_optimizer(AdamW{.lr = 0.05});
  }

  nn::Variable inputs() { return {context, random_floats(kTunedRows * kTunedWidth, 1), {kTunedRows, kTunedWidth}}; }
  nn::Variable classes() { return {context, random_ids(kTunedRows, kTunedClasses, 2), {kTunedRows}}; }
  nn::Variable loss() { return net(inputs(), nn::Targets{classes()}); }

  void step() {
    loss().backward();
    job.step();
    job.zero_grad();
  }

  Job& job;
  nn::JobContext context{job};
  nn::Handle<TunedNet> net;
};

TEST(Lora, HasTheLossAndTheGradientsOfTheWeightsThatItStandsFor) {
  run_jobs(3, [](Job& job) {
    const auto net = pretrained_net();
    nn::add_lora(net, {.rank = 3, .alpha = 5, .targets = {"up", "blocks.*.down", "head.weight"}});
    Tuning tuning(job, net);
    const float untuned = tuning.loss().item();
    tuning.step();
    const nn::Variable loss = tuning.loss();
    loss.backward();
    const State weights = weights_of(job), gradients = gradients_of(job);
    job.zero_grad();

    std::map<std::string, nn::Variable> leaves;
    for (const nn::Parameter& each : net->parameters()) {
      leaves[each.name()] = nn::Variable::leaf({tuning.context, weights.at(each.name()), each.shape()});
    }
    const auto apply = [&](const nn::Linear& layer, const nn::Variable& x) {
      const auto leaf = [&](const char* name) { return leaves.at(layer.path() + name); };
      const bool out_in = layer.layout() == nn::WeightLayout::kOutIn;
      const nn::Variable base = out_in ? leaf(".weight") : nn::transpose(leaf(".weight"), 0, 1);
      const nn::Variable merged = base + 5.0 / 3 * nn::matmul(leaf(".lora_B.weight"), leaf(".lora_A.weight"));
      return nn::matmul(x, nn::transpose(merged, 0, 1)) + leaf(".bias");
    };
    nn::Variable x = tuning.inputs();
    for (const auto& block : net->blocks) x = x + apply(*block->down, nn::gelu(apply(*block->up, x)));
    const nn::Variable expected = nn::cross_entropy_sum(apply(*net->head, x), tuning.classes());
    expected.backward();
    EXPECT_NEAR(loss.item(), expected.item(), 1e-5 * expected.item());
    State wanted;
    for (const auto& [name, leaf] : leaves) {
      if (name.find("lora_") != std::string::npos) wanted[name] = leaf.grad().to_vector();
    }
    EXPECT_TRUE(states_close(gradients, widen(wanted), 1e-4, 1e-4));

    const nn::WithoutAdapters base(tuning.context);
    EXPECT_EQ(tuning.loss().item(), untuned);
    EXPECT_NE(loss.item(), untuned);
  });
}

TEST(Lora, ACheckpointHoldsOnlyTheAdaptersAndRefusesAnotherBase) {
  const ScratchFolder folder;
  const auto adapted = [](nn::Handle<TunedNet> net) {
    nn::add_lora(net, {.rank = 2});
    nn::quantize(net);
    return net;
  };
  State saved;
  run_jobs(3, [&](Job& job) {
    Tuning tuning(job, adapted(pretrained_net()));
    tuning.step();
    job.save(folder.path(), 1);
    job.wait_for_save();
    if (const State weights = weights_of(job); job.rank() == 0) saved = weights;
  });
  const Checkpoint checkpoint(folder / "step-1");
  EXPECT_EQ(checkpoint.model()->entries().size(), 8);
  EXPECT_EQ(checkpoint.base().size(), 10);

  // It does not matter that the same values come in fp32, or on other ranks.
  run_jobs(2, [&](Job& job) {
    const Tuning tuning(job, adapted(pretrained_net(/*narrowed=*/false)));
    job.load(folder.path());
    EXPECT_TRUE(states_identical(weights_of(job), saved));
  });
  run_jobs(2, [&](Job& job) {
    const Tuning tuning(job, adapted(pretrained_net(true, 1)));
    EXPECT_TRUE(fails_with([&] { job.load(folder.path()); }, {"another base", "has other values"}));
  });
  run_jobs(1, [&](Job& job) {
    const Tuning tuning(job, adapted(nn::make<TunedNet>()));
    EXPECT_TRUE(fails_with([&] { job.load(folder.path()); }, {"leaves out their base", "Load the base's weights"}));
  });
}

TEST(Lora, ABaseThatHasBeenWrittenToGoesIntoTheCheckpoint) {
  const ScratchFolder folder;
  const std::vector<float> bias(kTunedClasses, 0.1F);
  for (const bool loads : {false, true}) {
    run_jobs(2, [&](Job& job) {
      const auto net = pretrained_net();
      nn::add_lora(net);
      const Tuning tuning(job, net);
      if (loads) {
        job.load(folder.path());
      } else {
        job.load_state_dict({{"head.bias", StateEntry({kTunedClasses}, bias)}}, StateOf::kModel, Strictness::kLenient);
        job.save(folder.path(), 1);
        job.wait_for_save();
      }
      EXPECT_EQ(weights_of(job).at("head.bias"), bias);
    });
  }
}

TEST(Lora, MistakesAreRefused) {
  const auto add = [](const nn::LoraOptions& options) { return [=] { nn::add_lora(nn::make<TunedNet>(), options); }; };
  EXPECT_TRUE(fails_with(add({.targets = {"up", "q_proj"}}), {"'q_proj' matches no linear layer", "blocks.1.up"}));
  EXPECT_TRUE(fails_with(add({.rank = 0}), {"rank is 0"}));
  EXPECT_TRUE(fails_with(add({.alpha = -1}), {"alpha is -1"}));
  EXPECT_TRUE(fails_with([] { nn::quantize(nn::make<TunedNet>()); }, {"frozen matrices", "Add LoRA"}));
  run_jobs(1, [](Job& job) {
    const auto net = pretrained_net();
    nn::add_lora(net);
    EXPECT_TRUE(fails_with([&] { nn::add_lora(net); }, {"has adapters already"}));
    const Tuning tuning(job, net);
    EXPECT_TRUE(fails_with([&] { nn::quantize(net); }, {"sharded already"}));
    EXPECT_TRUE(fails_with([&] { net->head->weight.unfreeze(); }, {"'head.weight'", "base of adapters"}));
    const auto full = nn::summon_full_params(net);
    EXPECT_TRUE(fails_with([&] { full[net->head->weight].assign(0); }, {"base of adapters"}));
  });
}

/// Whatever changes narrowed weights must end with the bits that fp32 master weights would.
TEST(FrozenWeights, InTheirFilesHalfTypeTakeLessMemoryAndChangeNoBit) {
  using Change = std::function<void(Tuning&)>;
  const std::vector<float> fine(37, 0.1F);
  const StateDict edit{{"blocks.0.up.bias", StateEntry({37}, fine)}};
  const std::vector<Change> changes{
      [](Tuning& each) { each.net->blocks[1]->up->weight.unfreeze(); },
      [&](Tuning& each) { each.job.load_state_dict(edit, StateOf::kModel, Strictness::kLenient); },
      [&](Tuning& each) { each.job.scatter_state_dict(edit, StateOf::kModel, Strictness::kLenient); },
      [](Tuning& each) { nn::summon_full_params(each.net)["blocks.0.up.bias"].assign(0.1); }};
  for (int turn = 0; const Change& change : changes) {
    for (const DType dtype : {DType::kFloat32, DType::kBFloat16, DType::kFloat16}) {
      std::array<State, 2> weights;
      std::array<int64_t, 2> bytes{};
      const fsdp_options options{.offload = turn++ % 4 % 3};
      for (const int narrowed : {0, 1}) {
        const auto train = [&](Job& job) {
          const auto net = pretrained_net(narrowed != 0);
          for (const auto& block : net->blocks) std::ranges::for_each(block->parameters(), &nn::Parameter::freeze);
          Tuning tuning(job, net, dtype);
          job.load_state_dict(job.full_state_dict());
          const Engine& engine = JobAccess::state(job).engine();
          const int64_t held = engine.backend().device().pool(Use::kParameters).stats().live_bytes +
                               engine.offloader().offloaded_bytes(Use::kParameters);
          tuning.step();
          change(tuning);
          tuning.step();
          if (const State now = weights_of(job); job.rank() == 0)
            std::tie(weights.at(narrowed), bytes.at(narrowed)) = std::pair(now, held);
        };
        run_jobs(3, train, options);
      }
      EXPECT_TRUE(states_identical(weights[1], weights[0])) << turn;
      EXPECT_LT(bytes[1], bytes[0]) << turn;
    }
  }
}

TEST(FrozenWeights, InNf4AreTheSameOnAnyRanksAndAnAverageLeavesThemAlone) {
  std::vector<State> weights;
  for (const int ranks : {1, 2, 3}) {
    const auto load = [&](Job& job) {
      const auto net = pretrained_net();
      nn::add_lora(net, {.rank = 2});
      nn::quantize(net);
      Tuning tuning(job, net);
      Ema average(job, 0.5);
      average.update();
      const UseEma averaged(average);
      const State now = weights_of(job);
      EXPECT_EQ(nn::summon_full_params(net)["blocks.1.down.weight"].to_vector(), now.at("blocks.1.down.weight"));
      if (job.rank() == 0) weights.push_back(now);
    };
    run_jobs(ranks, load, {.offload = ranks - 1});
    EXPECT_TRUE(states_identical(weights.back(), weights.front()));
  }
  const std::vector<float>& matrix = weights.front().at("blocks.1.down.weight");
  EXPECT_LE(std::set(matrix.begin() + 64, matrix.begin() + 128).size(), 16);
}

}  // namespace
}  // namespace fsdp::test
