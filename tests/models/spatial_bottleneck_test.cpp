#include "fsdp/models/spatial_bottleneck.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "fsdp/core/format.h"
#include "fsdp/nn/functional.h"
#include "fsdp/nn/halo_convolution.h"
#include "fsdp/nn/recompute.h"
#include "kernels/any_call.h"
#include "kernels/convolution/calls.h"
#include "nn/autograd.h"
#include "nn/group_access.h"
#include "runtime/arithmetic.h"
#include "runtime/check.h"
#include "runtime/hash.h"
#include "tests/models/checks.h"
#include "tests/models/exact_images.h"
#include "tests/support/gradients.h"
#include "tests/support/spy.h"

namespace fsdp::test {
namespace {

using models::SpatialBottleneck;
using Options = models::SpatialBottleneckOptions;

/// One forward and backward pass of a block, from given gradients of its result.
struct Problem {
  Shape input() const { return {batch, height, width, block.inputs}; }
  Shape output() const { return {batch, ceil_div(height, block.stride), ceil_div(width, block.stride), block.outputs}; }

  Options block{.inputs = 4, .middle = 3, .outputs = 6};
  int64_t batch = 2;
  int64_t height = 12;
  int64_t width = 3;
  DType dtype = DType::kFloat32;
  std::optional<DType> autocast;
  bool checkpointed = false;
  fsdp_options job{.sum_gradients = 1};
};

struct Data {
  explicit Data(const Problem& problem)
      : x(random_floats(problem.input().numel(), 1)), dy(random_floats(problem.output().numel(), 2)) {}

  std::vector<float> x, dy;
};

/// Tensors are whole, and the rest is rank 0's.
struct Result {
  std::vector<float> y, dx;
  State gradients;
  ExactState state;
  int64_t activation_bytes = 0;
  int64_t total_bytes = 0;
  size_t exchanges = 0;
};

/// Groups share the batch, and the ranks of a group the height.
class Share {
 public:
  Share(const Shape& whole, const Rank& rank, int group_size)
      : shape(whole.with(0, whole[0] * group_size / rank.size()).with(1, whole[1] / group_size)),
        run_(shape.with(0, 1).numel()),
        stride_(run_ * group_size),
        first_(rank.index() / group_size * shape[0] * stride_ + rank.index() % group_size * run_) {}

  Tensor take(const std::vector<float>& whole, nn::Context& context, DType dtype) const {
    std::vector<float> part(shape.numel());
    for (int64_t i = 0; i < shape[0]; ++i) std::copy_n(&whole[first_ + i * stride_], run_, &part[i * run_]);
    return value_of(nn::cast({context, part, shape}, dtype));
  }

  void put(const nn::Variable& values, std::vector<float>& whole) const {
    ASSERT_EQ(values.shape(), shape);
    const std::vector<float> part = values.to_vector();
    for (int64_t i = 0; i < shape[0]; ++i) std::copy_n(&part[i * run_], run_, &whole[first_ + i * stride_]);
  }

  const Shape shape;

 private:
  int64_t run_, stride_, first_;
};

/// As they start, norms are the identity. These also make up for what the convolutions shrink.
void randomize_norms(Job& job) {
  const StateDict state = job.sharded_state_dict();
  for (const auto& [name, entry] : state) {
    if (entry.shape().dims() != 1) continue;
    const std::vector<float> whole = random_floats(entry.shape().numel(), derive_key(0, name), 0.3F);
    for (int64_t i = 0; i < entry.numel(); ++i) {
      const float value = whole[entry.first() + i];
      const bool scale = name.ends_with("weight");
      entry.values()[i] = name.ends_with("var") ? std::exp(value) : scale ? 2 + value : value;
    }
  }
  job.load_state_dict(state);
}

Result solve(const Problem& problem, const Data& data, int ranks, int group_size) {
  Result result{.y = std::vector<float>(data.dy.size()), .dx = std::vector<float>(data.x.size())};
  run_ranks(ranks, [&](const Rank& rank) {
    Spy spy(rank.communicator, rank.device().space());
    Job job = open_job({rank.backend, spy}, problem.job);
    nn::JobContext context(job);
    const nn::Group group = context.group(group_size);
    const auto block = nn::make<SpatialBottleneck>(problem.block, group);
    if (problem.checkpointed) nn::checkpoint_activations(block, context);
    nn::fully_shard(block, context, {{problem.dtype}});
    models::sum_gradients_within(group, block, context);
    randomize_norms(job);

    const Share input(problem.input(), rank, group_size);
    const Share output(problem.output(), rank, group_size);
    const nn::Variable x = nn::Variable::leaf(make_variable(context, input.take(data.x, context, problem.dtype)));
    const nn::Autocast autocast(context, problem.autocast);
    const nn::Variable y = block(x);
    backward_from(y, output.take(data.dy, context, y.dtype()));
    if (rank.index() == 0) {
      result.activation_bytes = rank.device().pool(Use::kActivations).stats().peak_live_bytes;
      result.total_bytes = rank.device().total_stats().reserved_bytes;
      result.exchanges = spy.take(Operation::kSendReceive).size();
    }

    output.put(y, result.y);
    input.put(x.grad(), result.dx);
    State gradients = gradients_of(job);
    if (rank.index() == 0) result.gradients = std::move(gradients);
    for (const auto& [name, entry] : job.full_state_dict(StateOf::kModel, GatherTo::kRankZero)) {
      if (entry.dtype() != DType::kFloat32) continue;
      result.state[name].assign(entry.values().begin(), entry.values().end());
    }
  });
  return result;
}

/// The first and last `depth` rows of each slice.
std::vector<float> edges(const std::vector<float>& values, const Shape& shape, int group_size, int64_t depth) {
  const int64_t slice = shape[1] / group_size;
  const int64_t row_numel = shape[2] * shape[3];
  std::vector<float> found;
  for (int64_t row = 0; row < shape[0] * shape[1]; ++row) {
    if (row % slice >= depth && row % slice < slice - depth) continue;
    found.insert(found.end(), values.begin() + row * row_numel, values.begin() + (row + 1) * row_numel);
  }
  return found;
}

/// See close_at_scale.
struct Tolerance {
  double relative = 1e-4;
  double of_largest = 1e-5;
};

void expect_same(const Problem& problem, const Result& split, const Result& unsplit, int group_size,
                 Tolerance tolerance = {}) {
  const auto close = [&](const std::vector<float>& actual, const std::vector<float>& expected) {
    return exact::close_at_scale(actual, expected, tolerance.relative, tolerance.of_largest);
  };
  const auto close_at_seams = [&](const auto& actual, const auto& expected, const Shape& shape) {
    const int64_t depth = problem.block.dilation * shape[1] / problem.output()[1];
    return close(edges(actual, shape, group_size, depth), edges(expected, shape, group_size, depth));
  };
  EXPECT_TRUE(close(split.y, unsplit.y));
  EXPECT_TRUE(close(split.dx, unsplit.dx));
  EXPECT_TRUE(close_at_seams(split.y, unsplit.y, problem.output()));
  EXPECT_TRUE(close_at_seams(split.dx, unsplit.dx, problem.input()));
  EXPECT_GE(unsplit.gradients.size(), 3);
  EXPECT_TRUE(compare_states(split.gradients, unsplit.gradients, close));
}

void expect_unsplit_result(const Problem& problem, int group_size, Tolerance tolerance = {}) {
  const Data data(problem);
  expect_same(problem, solve(problem, data, group_size, group_size), solve(problem, data, 1, 1), group_size, tolerance);
}

exact::Images exact_block(const Problem& problem, const ExactState& state) {
  const Options& block = problem.block;
  const auto norm = block.norm == Options::Norm::kFrozen ? exact::frozen_batch_norm : exact::batch_norm;
  const exact::Window first{.stride = block.stride_in_1x1 ? block.stride : 1};
  const exact::Window second{3, block.stride_in_1x1 ? 1 : block.stride, block.dilation};
  const exact::Images x(problem.input(), state.at("x"));
  exact::Images y = relu(norm(convolve(x, state, "conv1", first), state, "bn1"));
  y = relu(norm(convolve(y, state, "conv2", second), state, "bn2"));
  y = norm(convolve(y, state, "conv3"), state, "bn3");
  if (block.stride == 1 && block.inputs == block.outputs) return relu(y + x);
  return relu(y + norm(convolve(x, state, "downsample.0", {.stride = block.stride}), state, "downsample.1"));
}

void expect_formula(const Problem& problem, int group_size) {
  SCOPED_TRACE(fmt::format("{} rows on {} ranks, stride {} in the {}, dilation {}", problem.height, group_size,
                           problem.block.stride, problem.block.stride_in_1x1 ? "1x1" : "3x3", problem.block.dilation));
  const Data data(problem);
  Result result = solve(problem, data, group_size, group_size);
  result.state["x"].assign(data.x.begin(), data.x.end());
  result.gradients["x"] = result.dx;
  EXPECT_TRUE(all_close(result.y, exact_block(problem, result.state).values, 1e-4, 1e-5));
  const auto loss = [&](const ExactState& state) {
    return std::inner_product(data.dy.begin(), data.dy.end(), exact_block(problem, state).values.begin(), 0.0);
  };
  expect_slopes(result.gradients, loss, result.state, 1e-4);
}

Problem with_steps(int64_t stride, bool stride_in_1x1, int64_t dilation, int64_t height = 12) {
  Problem problem{.height = height};
  problem.block.stride = stride;
  problem.block.stride_in_1x1 = stride_in_1x1;
  problem.block.dilation = dilation;
  return problem;
}

TEST(SpatialBottleneck, FollowsItsFormula) {
  expect_formula(with_steps(2, false, 1, 7), 1);
  expect_formula({.block = {.inputs = 4, .middle = 3, .outputs = 4}}, 2);
  expect_formula(with_steps(2, true, 1), 2);
  expect_formula(with_steps(2, false, 2), 3);
}

TEST(HostSpatialBottleneck, FollowsItsFormulaAtAnyStrideAndDilationDownToTheThinnestSlices) {
  for (const int64_t stride : {1, 2, 3}) {
    for (const int64_t dilation : {1, 2, 3}) {
      for (const int ranks : {2, 5}) {
        const int64_t spare = ranks == 2 ? 4 * stride : 0;
        expect_formula(with_steps(stride, true, dilation, ranks * (stride * dilation + spare)), ranks);
        expect_formula(with_steps(stride, false, dilation, ranks * (round_up(dilation, stride) + spare)), ranks);
      }
    }
  }
}

TEST(SpatialBottleneck, SynchronizedNormsSeeTheWholeImages) {
  Problem problem = with_steps(2, false, 1);
  problem.block.norm = Options::Norm::kSynchronized;
  expect_formula(problem, 3);
}

TEST(SpatialBottleneck, HalfTypesAndAutocastGiveTheUnsplitResult) {
  for (const auto& [dtype, last_place] : {std::pair(DType::kFloat16, 1e-3), std::pair(DType::kBFloat16, 8e-3)}) {
    SCOPED_TRACE(to_string(dtype));
    const Tolerance tolerance{2 * last_place, 2 * last_place};  // A seam's gradient is the sum of two rounded parts.
    Problem problem = with_steps(1, true, 2);
    problem.autocast = dtype;
    expect_unsplit_result(problem, 2, tolerance);
    problem.autocast.reset();
    problem.dtype = dtype;
    expect_unsplit_result(problem, 2, tolerance);
  }
}

TEST(SpatialBottleneck, RecomputationChangesNoBitAndFetchesNoHalo) {
  for (const Options::Norm norm : {Options::Norm::kFrozen, Options::Norm::kSynchronized}) {
    Problem problem = with_steps(2, false, 2);
    problem.block.norm = norm;
    if (norm == Options::Norm::kFrozen) problem.autocast = DType::kBFloat16;
    const Data data(problem);
    const Result plain = solve(problem, data, 3, 3);
    problem.checkpointed = true;
    const Result recomputed = solve(problem, data, 3, 3);
    EXPECT_TRUE(same_bits(recomputed.dx, plain.dx));
    EXPECT_TRUE(states_identical(recomputed.gradients, plain.gradients));
    EXPECT_EQ(recomputed.state, plain.state);
    EXPECT_EQ(plain.exchanges, 4);  // Up and down, in forward and in backward.
    EXPECT_EQ(recomputed.exchanges, 4);
  }
}

TEST(SpatialBottleneck, GradientsAreSummedWithinGroupsAndAveragedBetweenThem) {
  Problem problem{.batch = 4};
  const Data data(problem);
  Result whole = solve(problem, data, 1, 1);
  expect_same(problem, solve(problem, data, 4, 2), whole, 2);

  for (auto& [name, gradient] : whole.gradients) {
    for (float& value : gradient) value /= 2;
  }
  problem.job.sum_gradients = 0;
  for (const int shard_size : {4, 2}) {
    problem.job.shard_size = shard_size;
    expect_same(problem, solve(problem, data, 4, 2), whole, 2);
  }
}

TEST(SpatialBottleneck, AGroupWithoutImagesAddsNothing) {
  const Problem problem{.batch = 0};
  const Result result = solve(problem, Data(problem), 2, 2);
  EXPECT_EQ(result.gradients.size(), 4);
  for (const auto& [name, gradient] : result.gradients) EXPECT_EQ(gradient, std::vector<float>(gradient.size()));
}

nn::Variable some_images(nn::Context& context, int64_t height) {
  const Shape shape{1, height, 3, 4};
  return {context, random_floats(shape.numel(), height), shape};
}

TEST(SpatialBottleneck, EveryRankSaysWhyAHeightCannotBeSplit) {
  run_ranks(3, [](const Rank& rank) {
    const auto refuses = [&](const Problem& problem, int64_t slice, const std::vector<std::string_view>& parts) {
      Job job = open_job(rank);
      nn::JobContext context(job);
      const auto block = nn::make<SpatialBottleneck>(problem.block, context.group());
      EXPECT_TRUE(fails_with([&] { models::sum_gradients_within(context.group(), block, context); }, {"fully_shard"}));
      nn::fully_shard(block, context);
      return fails_with([&] { block(some_images(context, slice)); }, parts);
    };
    EXPECT_TRUE(refuses({}, rank.index() == 2 ? 3 : 4, {"conv2", "equal parts of the height", "rank 2 has [1, 3, 3"}));
    EXPECT_TRUE(refuses(with_steps(2, true, 1), 3, {"conv1", "height of 9 over 3 ranks", "multiple of 6"}));
    EXPECT_TRUE(refuses(with_steps(2, false, 1), 3, {"conv2", "stride of 2"}));
    EXPECT_TRUE(refuses(with_steps(1, true, 3), 2, {"conv2", "thinner than its halo of 3", "smaller group"}));
  });
  EXPECT_TRUE(fails_with([] { nn::HaloConv2d(4, 4, 2, {}); }, {"odd size"}));
}

TEST(HaloConv2d, WideWindowsInGroupsNeedNeitherGradient) {
  const Shape shape{1, 12, 3, 4};
  const std::vector<float> images = random_floats(shape.numel(), 1);
  const std::vector<float> dy = random_floats(6 * 2 * 2, 2);
  for (const bool frozen : {false, true}) {
    std::vector<float> dx(images.size());
    State gradients, weights;
    run_ranks(2, [&](const Rank& rank) {
      Job job = open_job(rank, {.sum_gradients = 1});
      nn::JobContext context(job);
      const auto layer = nn::make<nn::HaloConv2d>(4, 2, 5, context.group(), nn::HaloConv2dOptions{2, 1, 2});
      if (frozen) layer->weight.freeze();
      nn::fully_shard(layer, context);
      const Share input(shape, rank, 2);
      const Tensor slice = input.take(images, context, DType::kFloat32);
      const nn::Variable x = frozen ? nn::Variable::leaf(make_variable(context, slice)) : make_variable(context, slice);
      backward_from(layer(x), Share({1, 6, 2, 2}, rank, 2).take(dy, context, DType::kFloat32));
      if (frozen) input.put(x.grad(), dx);
      const std::pair states{weights_of(job), gradients_of(job)};
      if (rank.index() == 0) std::tie(weights, gradients) = states;
    });
    const auto loss = [&](const ExactState& state) {
      const exact::Images y = exact::convolve({shape, state.at("x")}, state, "layer", {5, 2, 1, 2});
      return std::inner_product(dy.begin(), dy.end(), y.values.begin(), 0.0);
    };
    expect_slopes(frozen ? State{{"x", dx}} : State{{"layer.weight", gradients.at("weight")}}, loss,
                  widen({{"x", images}, {"layer.weight", weights.at("weight")}}), 1e-4);
  }
}

using Log = std::vector<std::string>;

/// Notes each convolution, with the height of its input.
class NotingBackend final : public Backend {
 public:
  NotingBackend(Backend& backend, Log& log) : backend_(backend), log_(log) {}

  Device& device() override { return backend_.device(); }
  void launch(Stream& stream, const kernels::call::Any& call) override {
    if (const auto* convolution = call.get_if<kernels::call::Convolution>()) {
      log_.push_back(fmt::format("convolve {}", convolution->shape.down.inputs));
    }
    backend_.launch(stream, call);
  }

 private:
  Backend& backend_;
  Log& log_;
};

/// Completes each call at once, but notes it and the wait for its event. It is its own stream.
class NotingCommunicator final : public Communicator, private Stream {
 public:
  NotingCommunicator(Communicator& ranks, Log& log)
      : Communicator(ranks.rank(), ranks.size(), Space::kHost), ranks_(ranks), log_(log) {}

  Stream& stream() override { return *this; }
  Communicator& host() override { return ranks_; }
  void abort(std::string_view reason) noexcept override { ranks_.abort(reason); }
  void throw_if_aborted() override { ranks_.throw_if_aborted(); }
  std::unique_ptr<Communicator> split(int color, int key) override { return ranks_.split(color, key); }

 private:
  class Arrival final : public Event::State {
   public:
    explicit Arrival(Log& log) : log_(log) {}
    bool ready() const override { return false; }
    void wait() const override { log_.emplace_back("wait"); }

   private:
    Log& log_;
  };

  void enqueue(Collective collective) override {
    log_.emplace_back("exchange");
    relay(ranks_, collective).wait();
  }

  Event record() override { return {std::make_shared<Arrival>(log_), *this, log_.size()}; }
  void wait(const Event& event) override { event.wait(); }
  void call(std::function<void()> task) override { task(); }
  void copy(void* to, const void* from, int64_t bytes) override { ranks_.stream().copy(to, from, bytes); }

  Communicator& ranks_;
  Log& log_;
};

TEST(HostHaloConv2d, ConvolvesItsSliceWhileTheHalosTravel) {
  run_ranks(2, [](const Rank& rank) {
    Log log;
    NotingBackend backend(rank.backend, log);
    Job job = open_job({backend, rank.communicator});
    nn::JobContext context(job);
    const nn::Group group = nn::GroupAccess::make(std::make_unique<NotingCommunicator>(rank.communicator, log));
    const auto layer = nn::make<nn::HaloConv2d>(4, 4, 3, group);
    nn::fully_shard(layer, context);

    const Tensor slice = value_of(some_images(context, 8));
    const nn::Variable y = layer(nn::Variable::leaf(make_variable(context, slice)));
    EXPECT_EQ(std::exchange(log, {}), (Log{"exchange", "exchange", "convolve 8", "wait", "convolve 3"}));
    backward_from(y, slice);
    EXPECT_EQ(log, (Log{"exchange", "exchange", "convolve 8", "convolve 8", "convolve 3", "wait", "convolve 3"}));
  });
}

/// A block of ResNet-50, on images that are `scale` times as high and wide as those of its last stage.
struct Place {
  int64_t scale;
  Options block;
};

constexpr std::array<Place, 8> kResNet50{{{8, {64, 64, 256, 1}},
                                          {8, {256, 64, 256, 1}},
                                          {8, {256, 128, 512, 2}},
                                          {4, {512, 128, 512, 1}},
                                          {4, {512, 256, 1024, 2}},
                                          {2, {1024, 256, 1024, 1}},
                                          {2, {1024, 512, 2048, 2}},
                                          {1, {2048, 512, 2048, 1}}}};

/// `last` is the size of the last stage's images. Their height is rounded up to what the group can split.
Problem at_place(const Place& place, Extent last, int group_size, int64_t thinning = 1) {
  Problem problem{place.block, 1, place.scale * round_up(last.height, group_size), place.scale * last.width};
  for (int64_t* channels : {&problem.block.inputs, &problem.block.middle, &problem.block.outputs}) {
    *channels /= thinning;
  }
  return problem;
}

void expect_every_block(Extent last, int64_t thinning) {
  for (const Place& place : kResNet50) {
    for (const int group_size : {2, 4}) {
      Problem problem = at_place(place, last, group_size, thinning);
      SCOPED_TRACE(fmt::format("{} to {} on {} ranks", problem.input(), problem.output(), group_size));
      expect_unsplit_result(problem, group_size);
      problem.dtype = DType::kFloat16;
      expect_unsplit_result(problem, group_size, {0.1, 0.1});  // As in apex: rounding may move a value across a ReLU.
    }
  }
}

TEST(HostSpatialBottleneck, EveryBlockOfResNet50GivesTheUnsplitResultInLandscape) { expect_every_block({3, 5}, 16); }
TEST(HostSpatialBottleneck, EveryBlockOfResNet50GivesTheUnsplitResultInPortrait) { expect_every_block({5, 3}, 16); }
TEST(SlowHostSpatialBottleneck, EveryBlockOfResNet50GivesTheUnsplitResultInLandscape) {
  expect_every_block({25, 42}, 1);
}
TEST(SlowHostSpatialBottleneck, EveryBlockOfResNet50GivesTheUnsplitResultInPortrait) {
  expect_every_block({42, 25}, 1);
}

/// Halos and seams may add 5% to a rank's share of the activations, and weights and workspace 25% to that of the total.
void expect_memory_to_split(Extent last) {
  for (const int group_size : {2, 4}) {
    const Problem problem = at_place(kResNet50.front(), last, group_size);
    const Data data(problem);
    const Result whole = solve(problem, data, 1, 1);
    const Result split = solve(problem, data, group_size, group_size);
    fmt::print("{} on 1 and {} ranks: activations {} and {}, all pools {} and {}\n", problem.input(), group_size,
               format_bytes(whole.activation_bytes), format_bytes(split.activation_bytes),
               format_bytes(whole.total_bytes), format_bytes(split.total_bytes));
    EXPECT_LE(100 * group_size * split.activation_bytes, 105 * whole.activation_bytes);
    EXPECT_LE(100 * group_size * split.total_bytes, 125 * whole.total_bytes);
  }
}

TEST(HostSpatialBottleneck, ARankNeedsItsShareOfTheMemory) { expect_memory_to_split({16, 16}); }
TEST(SlowHostSpatialBottleneck, ARankNeedsItsShareOfTheMemory) { expect_memory_to_split({25, 42}); }

}  // namespace
}  // namespace fsdp::test
