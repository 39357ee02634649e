// Convolutional models under the engine.
#include "fsdp/nn/vision.h"

#include "fsdp/nn/batch_norm.h"
#include "fsdp/nn/wrap.h"
#include "tests/nn/scenario.h"

namespace fsdp::test {
namespace {

using namespace nn;

void check_frozen_trunk(int64_t image_size) {
  run_ranks(2, [image_size](const Rank& rank) {
    std::vector<State> results;
    for (const bool by_flag : {true, false}) {
      const auto build = [=] {
        const auto trunk = chain(make<Conv2d>(3, 64, 3), make<Relu>(), make<GlobalAvgPool>());
        const auto head = dense(64, 10);
        const auto net = chain(trunk, head);
        if (by_flag) std::ranges::for_each(trunk->parameters(), &Parameter::freeze);
        const auto shard = [=](JobContext& context, const ShardOptions& options) {
          fully_shard(trunk, context, options);
          fully_shard(head, context, options);
        };
        return Model{net.shared(), shard, [=](const Batch& batch) {
                       const Variable logits = net(batch.floats({2, image_size, image_size, 3}));
                       return cross_entropy_sum(logits, batch.ids({2}, 10));
                     }};
      };
      Training training{.rule = Sgd{.lr = 0.1, .momentum = 0.9}, .clip = 1};
      if (!by_flag) training.dropped = {"0.0.weight", "0.0.bias"};
      results.push_back(train_beside_reference(rank, build, training));
    }
    EXPECT_TRUE(states_identical(results[0], results[1]));
  });
}

TEST(Vision, ATrunkIsFrozenByFlagOrByDroppingItsGradients) { check_frozen_trunk(7); }
TEST(SlowHostVision, ATrunkIsFrozenByFlagOrByDroppingItsGradients) { check_frozen_trunk(224); }

/// Runs its blocks once for each of three sets of images.
struct MultiForward : Module {
  static constexpr std::array<int64_t, 3> kImageSizes{16, 9, 9};

  explicit MultiForward(const std::vector<int64_t>& channels) {
    for (size_t i = 0; i + 1 < channels.size(); ++i) {
      // Batch norm cancels a bias, whose gradient would then be nothing but rounding.
      const auto convolution = make<Conv2d>(channels[i], channels[i + 1], 3, Conv2dOptions{.bias = false});
      blocks.push_back(adopt(std::to_string(i), chain(convolution, make<BatchNorm>(channels[i + 1]), make<Relu>())));
    }
  }

  std::vector<Variable> forward(const std::vector<Variable>& images) const {
    std::vector<Variable> logits;
    for (Variable x : images) {
      for (const auto& block : blocks) x = block(x);
      logits.push_back(head(global_avg_pool(x)));
    }
    return logits;
  }

  std::vector<Handle<Sequential>> blocks;
  Handle<Linear> head = add_module<Linear>("head", 8, 10);
};

/// Takes the images of `count` ranks from `first` on as one batch, and returns each rank's loss.
std::vector<Variable> losses_of(const Handle<MultiForward>& net, Batch batch, int first, int count) {
  std::vector<Variable> images(MultiForward::kImageSizes.size());
  for (batch.rank = first; batch.rank < first + count; ++batch.rank) {
    for (size_t i = 0; i < images.size(); ++i) {
      const Variable own = batch.floats({2, MultiForward::kImageSizes.at(i), MultiForward::kImageSizes.at(i), 3}, i);
      images[i] = images[i].defined() ? concatenate(images[i], own) : own;
    }
  }
  const std::vector<Variable> logits = net(images);
  const Variable labels(batch.context, std::vector<int32_t>{0, 1, 2, 3, 4, 5}, {6});
  std::vector<Variable> losses;
  for (int64_t rank = 0; rank < count; ++rank) {
    const auto own = [&](int set) { return slice(logits[set], 2 * rank, 2); };
    losses.push_back(cross_entropy_sum(concatenate(concatenate(own(0), own(1)), own(2)), labels) * (1.0F / 6));
  }
  return losses;
}

enum Flag { kDeep, kHalf, kFlatten, kNormsApart, kSynchronized, kCheckpointed, kBuckets, kFlags };

Model multi_forward(const std::vector<bool>& on, const ShardOptions& root_options) {
  const auto net = make<MultiForward>(on[kDeep] ? std::vector<int64_t>{3, 4, 4, 8} : std::vector<int64_t>{3, 4, 8});
  const auto shard = [=](JobContext& context, const ShardOptions& options) {
    if (on[kSynchronized]) synchronize_batch_norms(net, context.group());
    if (on[kNormsApart]) shard_batch_norms(net, context);
    for (size_t i = 0; i < net->blocks.size(); ++i) {
      if (i > 0 && on[kCheckpointed]) checkpoint_activations(net->blocks[i], context);
      fully_shard(net->blocks[i], context, options);
    }
    fully_shard(net->head, context, options);
    fully_shard(net, context, root_options);
    set_gradient_divide_factors(net, {1, 2});
  };
  const auto loss = [=](const Batch& batch) {
    if (net->sharded() || !on[kSynchronized]) return losses_of(net, batch, batch.rank, 1).front();
    // The reference has plain batch norm on both ranks' images. Each turn has one rank's loss and half the gradient.
    const std::vector<Variable> both = losses_of(net, batch, 0, 2);
    const Variable mean = (both[0] + both[1]) * 0.5F;
    return record(value_of(both[batch.rank]), {mean}, [](const Gradients& d) { d.give(0, d.of_output); });
  };
  return {net.shared(), shard, loss};
}

void check_multi_forward(const Rank& rank, const std::vector<bool>& on) {
  Training training{.rule = Sgd{.lr = 0.1, .momentum = 0.9}};
  training.job.bucket_cap_bytes = on[kBuckets] ? 25 << 20 : 0;
  training.shard.flatten = on[kFlatten];
  if (on[kHalf]) {
    training.shard.inputs = training.autocast = DType::kFloat16;
    training.loss_scale = 128;
  }
  const auto build = [&] { return multi_forward(on, training.shard); };
  train_beside_reference(rank, build, training);
}

TEST(Vision, BlocksWithBatchNormRunSeveralTimesInOneForward) {
  run_ranks(2, [](const Rank& rank) {
    // Flags are the parities of the subsets of three bits, so any two meet in all four ways.
    for_all_flags(3, [&](const std::vector<bool>& bit) {
      const bool a = bit[0], b = bit[1], c = bit[2];
      check_multi_forward(rank, {a, b, c, a != b, a != c, b != c, (a != b) != c});
    });
  });
}

TEST(SlowVision, BlocksWithBatchNormRunSeveralTimesInEveryCombination) {
  run_ranks(2, [](const Rank& rank) {
    for_all_flags(kFlags, [&](const std::vector<bool>& on) { check_multi_forward(rank, on); });
  });
}

TEST(Vision, BatchNormsStayInFp32InsideAHalfPrecisionModel) {
  run_ranks(2, [](const Rank& rank) {
    for (const bool widened : {false, true}) {
      Job job = open_job(rank);
      JobContext context(job);
      const auto convolution = make<Conv2d>(3, 4, 3);
      const auto norm = make<BatchNorm>(4);
      const auto net = chain(convolution, norm);
      shard_batch_norms(net, context, [=](ShardOptions& options) { options.cast_inputs = widened; });
      fully_shard(net, context, {kMixed});
      EXPECT_EQ(net(Batch{context}.floats({2, 5, 5, 3})).dtype(), widened ? DType::kFloat32 : DType::kFloat16);
      EXPECT_EQ(Variable(convolution->weight).dtype(), DType::kFloat16);
      EXPECT_EQ(Variable(norm->weight).dtype(), DType::kFloat32);
      EXPECT_EQ(Variable(norm->running_var).dtype(), DType::kFloat32);
    }
  });
}

}  // namespace
}  // namespace fsdp::test
