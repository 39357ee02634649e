#include "fsdp/models/swav.h"

#include <cmath>
#include <numeric>

#include "fsdp/nn/batch_norm.h"
#include "fsdp/nn/clustering.h"
#include "fsdp/nn/recompute.h"
#include "fsdp/nn/wrap.h"
#include "nn/fully_shard.h"
#include "nn/group_access.h"
#include "nn/module_access.h"
#include "runtime/hash.h"
#include "tests/models/checks.h"
#include "tests/models/swav_reference.h"
#include "tests/support/spy.h"

namespace fsdp::test {
namespace {

using models::RegNetOptions;
using models::Swav;
using models::SwavHeadOptions;
using models::SwavLossOptions;

constexpr SwavHeadOptions kSmallHead{.embedding = 5, .prototypes = 7};

RegNetOptions small_trunk() { return {.stem_width = 4, .stages = {{4, 1}, {8, 2}}, .group_width = 2, .se_ratio = 0.5}; }

double sum_of(std::span<const double> values) { return std::accumulate(values.begin(), values.end(), 0.0); }

/// One rank's samples, among those of all.
struct Samples {
  Samples(const std::vector<int64_t>& counts, int rank)
      : first(std::accumulate(counts.begin(), counts.begin() + rank, int64_t{0})),
        count(counts[rank]),
        total(std::accumulate(counts.begin(), counts.end(), int64_t{0})) {}

  /// Their part of each crop.
  template <class T>
  std::vector<T> of(const std::vector<T>& all, int64_t crops) const {
    const int64_t numel = std::ssize(all) / crops / total;
    std::vector<T> own;
    for (int64_t crop = 0; crop < crops; ++crop) {
      const auto begin = all.begin() + (crop * total + first) * numel;
      own.insert(own.end(), begin, begin + count * numel);
    }
    return own;
  }

  int64_t first, count, total;
};

TEST(HostRegNet, Y16GfHasTheParametersOfTorchvision) {
  const models::RegNet trunk(RegNetOptions::y_16gf());
  std::map<std::string, Shape> shapes;
  int64_t numel = 0;
  for (const nn::Parameter& parameter : trunk.parameters()) {
    shapes[parameter.name()] = parameter.shape();
    numel += parameter.shape().numel();
  }
  EXPECT_EQ(numel + (trunk.features() + 1) * 1000, 83'590'140);  // With its classifier.
  EXPECT_EQ(trunk.blocks().size(), 18);
  EXPECT_EQ(shapes["stem.0.weight"], (Shape{32, 3, 3, 3}));
  EXPECT_EQ(shapes["trunk_output.block1.block1-0.proj.0.weight"], (Shape{224, 32, 1, 1}));
  EXPECT_EQ(shapes["trunk_output.block3.block3-10.f.b.0.weight"], (Shape{1232, 112, 3, 3}));
  EXPECT_EQ(shapes["trunk_output.block4.block4-0.f.se.fc1.weight"], (Shape{308, 3024, 1, 1}));
  EXPECT_EQ(shapes["trunk_output.block4.block4-0.f.c.1.bias"], (Shape{3024}));
}

TEST(HostRegNet, RefusesWhatItCannotBuild) {
  const auto building = [](const RegNetOptions& options) { return [options] { nn::make<models::RegNet>(options); }; };
  EXPECT_TRUE(fails_with(building({}), {"at least one stage"}));
  EXPECT_TRUE(fails_with(building({.stages = {{12, 1}}}), {"width 12", "group width of 8"}));
  EXPECT_TRUE(fails_with(building({.stages = {{8, 0}}}), {"depth 0"}));
  EXPECT_TRUE(fails_with(building({.stages = {{8, 1}}, .se_ratio = 0.01}), {"none of 32 channels"}));
}

/// A gradient is rounded to `dtype`, whose last place is worth `rounding`.
void expect_loss(const std::vector<int64_t>& counts, const SwavLossOptions& options, DType dtype = DType::kFloat32,
                 double rounding = 0) {
  constexpr int64_t kPrototypes = 11;
  run_ranks(static_cast<int>(counts.size()), [&](const Rank& rank) {
    Job job = open_job(rank);
    nn::JobContext context(job);
    const Samples samples(counts, rank.index());
    const Shape shape{options.crops * samples.total, 1, 1, kPrototypes};
    const std::vector<float> all = nn::cast({context, random_floats(shape.numel(), 3, 0.3F), shape}, dtype).to_vector();
    const nn::Variable own(context, samples.of(all, options.crops), {options.crops * samples.count, kPrototypes});
    const nn::Variable scores = nn::Variable::leaf(nn::cast(own, dtype));
    const nn::Variable loss = models::swav_loss_sum(scores, context.group(), options);
    loss.backward();

    const exact::Images whole(shape, {all.begin(), all.end()});
    const exact::Assignments assignments = exact::swav_assignments(whole, options);
    const double expected = sum_of(samples.of(exact::swav_losses(whole, assignments, options), 1));
    EXPECT_NEAR(loss.item(), expected, 1e-5 * expected);
    std::vector<double> slopes(all.size());
    for (size_t i = 0; i < all.size(); ++i) {
      for (const double step : {1e-6, -1e-6}) {
        exact::Images moved = whole;
        moved.values[i] += step;
        slopes[i] += sum_of(exact::swav_losses(moved, assignments, options)) / (2 * step);
      }
    }
    // Sinkhorn's exponents are fp32, and up to 1 / epsilon.
    EXPECT_TRUE(all_close(scores.grad().to_vector(), samples.of(slopes, options.crops), 1e-4 + rounding,
                          1e-6 / options.epsilon));
  });
}

TEST(SwavLoss, IsThatOfOneProcessHoweverTheSamplesAreDealt) {
  expect_loss({5}, {});
  expect_loss({3, 3}, {.crops = 4});
  expect_loss({4, 0, 1}, {.crops = 3, .assigned_crops = {2}, .temperature = 0.2F, .epsilon = 0.03F, .iterations = 5});
}

TEST(SwavLoss, TakesHalfTypes) {
  expect_loss({2, 3}, {.crops = 3}, DType::kFloat16, 1e-3);
  expect_loss({2, 3}, {.crops = 3}, DType::kBFloat16, 8e-3);
}

TEST(SwavLoss, HoldsWhereExponentialsWouldLeaveFp32AndWithoutIterations) {
  expect_loss({2, 3}, {.epsilon = 0.004F});
  expect_loss({3}, {.iterations = 0});
}

TEST(SwavLoss, RefusesOptionsThatDoNotFit) {
  const auto backend = open_backend();
  nn::Context context(*backend);
  const nn::Variable scores(context, random_floats(12, 1), {4, 3});
  const auto loss = [&](const SwavLossOptions& options) {
    return [&scores, options] { models::swav_loss_sum(scores, {}, options); };
  };
  EXPECT_TRUE(fails_with(loss({.crops = 1}), {"at least 2 crops"}));
  EXPECT_TRUE(fails_with(loss({.crops = 3}), {"3 crops", "[4, 3]"}));
  EXPECT_TRUE(fails_with(loss({.assigned_crops = {2}}), {"crop 2", "0 to 1"}));
  EXPECT_TRUE(fails_with(loss({.temperature = 0}), {"positive temperature"}));
  EXPECT_TRUE(fails_with(loss({.epsilon = 0}), {"positive epsilon"}));
}

TEST(L2Normalize, LeavesARowOfZerosAndTakesOneWhoseSquaresLeaveFp16) {
  const auto backend = open_backend();
  nn::Context context(*backend);
  const nn::Variable x(context, std::vector<float>{0, 0, 0, 3000, 0, -4000}, {2, 3});
  const nn::Variable y = nn::l2_normalize(nn::cast(x, DType::kFloat16));
  EXPECT_EQ(y.dtype(), DType::kFloat16);
  EXPECT_TRUE(all_close(y.to_vector(), std::vector<double>{0, 0, 0, 0.6, 0, -0.8}, 1e-3, 0));
}

/// With SyncBN. The gradients are checked in fp32 alone: rounding to a half type moves values across ReLUs.
void expect_one_process(const std::vector<int64_t>& counts, const RegNetOptions& trunk, DType dtype = DType::kFloat32,
                        std::optional<DType> autocast = {}, double tolerance = 1e-5) {
  run_ranks(static_cast<int>(counts.size()), [&](const Rank& rank) {
    Job job = open_job(rank, {.sum_gradients = 1});
    nn::JobContext context(job);
    const auto model = nn::make<Swav>(trunk, kSmallHead);
    nn::synchronize_batch_norms(model, context.group());
    model->shard(context, {{dtype}});
    randomize(job);
    const ExactState weights = widen(weights_of(job));

    const SwavLossOptions options{.crops = 3};
    const Samples samples(counts, rank.index());
    const Shape shape{options.crops * samples.total, 10, 9, 3};
    const std::vector<float> all = random_floats(shape.numel(), 4);
    const nn::Variable images(context, samples.of(all, options.crops), shape.with(0, options.crops * samples.count));
    const nn::Autocast narrow(context, autocast);
    const nn::Variable loss = models::swav_loss_sum(model(std::vector{images}), context.group(), options);
    loss.backward();
    const State gradients = gradients_of(job);
    EXPECT_EQ(gradients.size(), weights.size());

    const auto scores_at = [&](const ExactState& state) {
      return exact::swav_scores({shape, {all.begin(), all.end()}}, state, trunk);
    };
    const exact::Assignments assignments = exact::swav_assignments(scores_at(weights), options);
    const auto losses_at = [&](const ExactState& state) {
      return exact::swav_losses(scores_at(state), assignments, options);
    };
    const double expected = sum_of(samples.of(losses_at(weights), 1));
    EXPECT_NEAR(loss.item(), expected, tolerance * expected);
    if (rank.index() != 0 || dtype != DType::kFloat32 || autocast) return;
    expect_slopes(
        gradients, [&](const ExactState& state) { return sum_of(losses_at(state)); }, weights, 1e-3);
  });
}

TEST(Swav, RanksWithDifferentSamplesMatchOneProcess) { expect_one_process({2, 0, 3}, small_trunk()); }

TEST(HostSwav, OneRankMatchesOneProcessWithoutExcitation) {
  RegNetOptions trunk = small_trunk();
  trunk.se_ratio = 0;
  expect_one_process({3}, trunk);
}

TEST(Swav, RunsInHalfTypesAndUnderAutocast) {
  // The tolerances are four in the last place.
  expect_one_process({2, 2}, small_trunk(), DType::kBFloat16, {}, 3e-2);
  expect_one_process({2, 2}, small_trunk(), DType::kFloat32, DType::kFloat16, 4e-3);
}

/// A whole model and its loss, on one large and two small crops of two samples.
struct MultiCrop : nn::Module {
  nn::Variable forward(const std::vector<nn::Variable>& batches, const nn::Group& group) const {
    return models::swav_loss_sum(swav(batches), group, {.crops = 3, .assigned_crops = {0}});
  }

  nn::Handle<Swav> swav = add_module<Swav>("swav", small_trunk(), kSmallHead);
};

TEST(Swav, RecomputationChangesNoBitAndRepeatsNoSinkhorn) {
  run_ranks(2, [](const Rank& rank) {
    const auto gradients = [&](bool checkpointed) {
      Job job = open_job(rank);
      nn::JobContext context(job);
      auto spy = std::make_unique<Spy>(rank.communicator, rank.device().space());
      Spy& sinkhorn = *spy;
      const nn::Group group = nn::GroupAccess::make(std::move(spy));
      const auto model = nn::make<MultiCrop>();
      if (checkpointed) nn::checkpoint_activations(model, context);
      nn::fully_shard(model, context);
      std::vector<nn::Variable> batches;
      for (const Shape& shape : {Shape{2, 10, 10, 3}, Shape{4, 6, 6, 3}}) {
        batches.emplace_back(context, random_floats(shape.numel(), rank.index()), shape);
      }
      model(batches, group).backward();
      EXPECT_EQ(sinkhorn.take(Operation::kAllGather).size(), 3);
      return gradients_of(job);
    };
    const State plain = gradients(false);
    EXPECT_TRUE(states_identical(gradients(true), plain));
  });
}

TEST(Swav, NormalizingScalesEachPrototypeAcrossShardsAndNothingElse) {
  run_ranks(3, [](const Rank& rank) {
    for (const bool own_unit : {true, false}) {
      Job job = open_job(rank, {.alignment = 1});
      nn::JobContext context(job);
      const auto head = nn::make<models::SwavHead>(4, kSmallHead);
      EXPECT_TRUE(fails_with([&] { head->normalize_prototypes(context); }, {"Shard the model first"}));
      own_unit ? head->shard(context, {{DType::kBFloat16}}) : nn::fully_shard(head, context);
      ExactState expected = widen(weights_of(job));
      std::vector<double>& prototypes = expected.at("prototypes.weight");
      for (auto row = prototypes.begin(); row != prototypes.end(); row += kSmallHead.embedding) {
        const double length = std::sqrt(std::inner_product(row, row + kSmallHead.embedding, row, 0.0));
        std::for_each(row, row + kSmallHead.embedding, [&](double& value) { value /= length; });
      }
      head->normalize_prototypes(context);
      EXPECT_TRUE(states_close(weights_of(job), expected, 1e-6, 0));
    }
  });
}

/// Five steps of SGD, of which the first three leave the prototypes alone. Each rank has the crops of one image of its
/// own, and its own batch statistics.
struct Pretraining {
  static constexpr int kSteps = 5;
  static constexpr int kFrozenSteps = 3;
  static constexpr double kRate = 0.01;

  nn::Variable crops(nn::Context& context, int rank, int step) const {
    const Shape shape{loss.crops, image_size, image_size, 3};
    return {context, random_floats(shape.numel(), derive_key(rank, step)), shape};
  }

  RegNetOptions trunk;
  SwavHeadOptions head;
  int64_t image_size;
  int ranks;
  int first_kept_step = 0;
  SwavLossOptions loss{.crops = 8, .epsilon = 0.03F};
};

struct History {
  struct Step {
    int number;
    State before, gradients, after;
  };

  std::vector<std::vector<float>> losses;  // By rank, then by step.
  std::vector<Step> steps;
};

History pretrain(const Pretraining& run, int shard_size) {
  History history{.losses = std::vector<std::vector<float>>(run.ranks)};
  run_ranks(run.ranks, [&](const Rank& rank) {
    Job job = open_job(rank, {.shard_size = shard_size});
    nn::JobContext context(job);
    const auto model = nn::make<Swav>(run.trunk, run.head);
    nn::shard_batch_norms(model, context);
    model->shard(context, {});
    job.add_optimizer(Sgd{.lr = Pretraining::kRate});
    for (int number = 0; number < Pretraining::kSteps; ++number) {
      const bool kept = number >= run.first_kept_step;
      const auto snapshot = [&](State (*read)(Job&)) { return kept ? read(job) : State(); };
      const std::vector batches{run.crops(context, rank.index(), number)};
      const nn::Variable loss = models::swav_loss_sum(model(batches), context.group(), run.loss);
      loss.backward();
      history.losses[rank.index()].push_back(loss.item());
      History::Step step{number, snapshot(weights_of), snapshot(gradients_of)};
      if (number < Pretraining::kFrozenSteps) model->head->drop_prototype_gradients(context);
      job.step();
      job.zero_grad();
      step.after = snapshot(weights_of);
      if (kept && rank.index() == 0) history.steps.push_back(std::move(step));
    }
  });
  return history;
}

/// The same step from the same weights, with no engine and no other ranks.
void expect_unsharded_step(const Pretraining& run, const History& history, const History::Step& step) {
  SCOPED_TRACE(testing::Message() << "step " << step.number);
  const auto backend = open_backend();
  nn::Context context(*backend);
  const auto model = nn::make<Swav>(run.trunk, run.head);
  for (const nn::Parameter& parameter : model->parameters()) {
    const nn::Variable values(context, step.before.at(parameter.name()), parameter.shape());
    nn::ModuleAccess::bind(parameter, {.variable = nn::Variable::leaf(values)});
  }
  for (const nn::Buffer& buffer : model->buffers()) {
    const Tensor values = context.empty(buffer.shape(), buffer.dtype());
    kernels::zero(*backend, values);
    nn::ModuleAccess::bind(buffer, {.variable = make_variable(context, values)});
  }

  std::vector<nn::Variable> by_rank;
  double sharded_loss = 0;
  for (int rank = 0; rank < run.ranks; ++rank) {
    by_rank.push_back(model(std::vector{run.crops(context, rank, step.number)}));
    sharded_loss += history.losses[rank][step.number];
  }
  nn::Variable scores = nn::slice(by_rank.front(), 0, 0);
  for (int64_t crop = 0; crop < run.loss.crops; ++crop) {
    for (const nn::Variable& own : by_rank) scores = nn::concatenate(scores, nn::slice(own, crop, 1));
  }
  const nn::Variable loss = models::swav_loss_sum(scores, {}, run.loss);
  loss.backward(1 / static_cast<float>(run.ranks));
  EXPECT_NEAR(sharded_loss, loss.item(), 1e-5 * sharded_loss);

  for (const nn::Parameter& parameter : model->parameters()) {
    const std::string name = parameter.name();
    const std::vector<float>& gradient = step.gradients.at(name);
    // Sinkhorn sums in another order, and its exponents of up to 1 / epsilon make that 1e-5 of an assignment.
    EXPECT_TRUE(exact::close_at_scale(gradient, nn::Variable(parameter).grad().to_vector(), 1e-4, 1e-4)) << name;
    const bool frozen = name == "head.prototypes.weight" && step.number < Pretraining::kFrozenSteps;
    std::vector<double> moved(step.before.at(name).begin(), step.before.at(name).end());
    for (size_t i = 0; i < moved.size() && !frozen; ++i) moved[i] -= Pretraining::kRate * gradient[i];
    EXPECT_TRUE(all_close(step.after.at(name), moved, 2e-7, 1e-8)) << name;
  }
}

void expect_data_parallel_bits(const Pretraining& run) {
  const History sharded = pretrain(run, run.ranks);
  for (const History::Step& step : sharded.steps) expect_unsharded_step(run, sharded, step);
  const History replicated = pretrain(run, 1);
  for (int rank = 0; rank < run.ranks; ++rank) EXPECT_TRUE(same_bits(sharded.losses[rank], replicated.losses[rank]));
  EXPECT_TRUE(states_identical(sharded.steps.back().after, replicated.steps.back().after));
}

TEST(Swav, ShardedPretrainingHasTheBitsOfDataParallel) {
  expect_data_parallel_bits({.trunk = {.stem_width = 4, .stages = {{8, 1}}, .group_width = 4},
                             .head = kSmallHead,
                             .image_size = 6,
                             .ranks = 2,
                             .first_kept_step = 4});
}

TEST(HostSwav, ShardedPretrainingOfFourStagesHasTheBitsOfDataParallel) {
  const RegNetOptions trunk{.stem_width = 8, .stages = {{16, 2}, {32, 2}, {48, 3}, {64, 1}}};
  for (const int ranks : {2, 3}) expect_data_parallel_bits({trunk, {.embedding = 16, .prototypes = 30}, 40, ranks});
}

TEST(SlowHostSwav, ShardedPretrainingOfRegNetY16GfHasTheBitsOfDataParallel) {
  expect_data_parallel_bits({.trunk = RegNetOptions::y_16gf(), .image_size = 224, .ranks = 2, .first_kept_step = 4});
}

}  // namespace
}  // namespace fsdp::test
