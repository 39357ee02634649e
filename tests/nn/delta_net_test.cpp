#include "fsdp/nn/delta_net.h"

#include <cmath>

#include "fsdp/nn.h"
#include "tests/support/expect.h"
#include "tests/support/jobs.h"

namespace fsdp::nn {
namespace {

const GatedDeltaNetOptions kDeltaNet{.width = 7,
                                     .key_heads = 1,
                                     .value_heads = 2,
                                     .key_head_size = 6,
                                     .value_head_size = 10,
                                     .convolution_size = 3,
                                     .norm_epsilon = 1e-2F,
                                     .init = Init::normal(0.5F)};

/// The layer's parameters, applied a token at a time in general arithmetic, which also finds the gradients.
struct ComposedDeltaNet : GatedDeltaNet {
  ComposedDeltaNet() : GatedDeltaNet(kDeltaNet) {}

  Variable forward(const Variable& x, const Documents& documents) const {
    const Variable mixed = squeeze(in_proj_qkv(x), 0), beta = squeeze(sigmoid(in_proj_b(x)), 0);
    const Variable decay = squeeze(exp(-exp(a_log) * softplus(in_proj_a(x) + dt_bias)), 0);
    const Variable taps = transpose(squeeze(conv1d->weight, 1), 0, 1);
    const auto unit = [](const Variable& row) { return reshape(row * rsqrt(sum(square(row), 0) + 1e-6), {6, 1}); };
    std::vector<Variable> reads;
    for (const int64_t length : documents.lengths()) {
      Variable state = zeros(x.context(), {2, 6, 10});
      for (int64_t position = 0; position < length; ++position) {
        const int64_t t = std::ssize(reads), seen = std::min<int64_t>(position + 1, 3);
        const Variable qkv = silu(sum(slice(mixed, t + 1 - seen, seen) * slice(taps, 3 - seen, seen), 0));
        const Variable q = unit(slice(qkv, 0, 6)), k = unit(slice(qkv, 6, 6));
        state = state * reshape(slice(decay, t, 1), {2, 1, 1});
        const Variable error = reshape(slice(qkv, 12, 20), {2, 1, 10}) - sum(k * state, 1, true);
        state = state + k * error * reshape(slice(beta, t, 1), {2, 1, 1});
        reads.push_back(sum(q * state, 1) / std::sqrt(6.0));
      }
    }
    const Variable read = concatenate(reads);
    const Variable normalised = read * rsqrt(mean(square(read), 1, true) + kDeltaNet.norm_epsilon) * norm->weight;
    return out_proj(reshape(normalised, {1, x.shape()[1], 20}) * silu(in_proj_z(x)));
  }
};

Variable delta_net_input(Context& context, int64_t batch, int64_t length) {
  const Shape shape{batch, length, kDeltaNet.width};
  return {context, test::random_floats(shape.numel(), 1), shape};
}

struct DeltaNetTraining {
  bool recompute = false;
  std::optional<DType> autocast;
  Precision precision;
};

/// Returns the result of a layer on two documents, and the gradients of its parameters and its input.
template <class Layer>
test::State train_delta_net(const DeltaNetTraining& how, const auto&... options) {
  test::State results;
  test::run_jobs(1, [&](Job& job) {
    JobContext context(job);
    const auto layer = make<Layer>(options...);
    if (how.recompute) checkpoint_activations(layer, context);
    fully_shard(layer, context, {.precision = how.precision});
    const Variable x = Variable::leaf(delta_net_input(context, 1, 9));
    const Autocast autocast(context, how.autocast);
    const Variable y = layer(x, Documents(context, std::vector<int64_t>{4, 5}));
    EXPECT_EQ(y.dtype(), how.autocast.value_or(how.precision.parameters));
    sum(y * detach(x)).backward();
    results = test::gradients_of(job);
    results["y"] = y.to_vector();
    results["x"] = x.grad().to_vector();
  });
  return results;
}

/// `tolerance` is relative to the largest value.
testing::AssertionResult nearly_equal(const std::vector<float>& actual, const std::vector<float>& expected,
                                      double tolerance) {
  const float largest = std::abs(std::ranges::max(expected, {}, [](float value) { return std::abs(value); }));
  return test::all_close(actual, std::vector<double>(expected.begin(), expected.end()), 0, tolerance * largest);
}

TEST(DeltaNet, HasTheParametersOfTransformers) {
  std::map<std::string, Shape> shapes;
  const auto layer = make<GatedDeltaNet>(kDeltaNet);
  for (const Parameter& parameter : layer->parameters()) shapes[parameter.name()] = parameter.shape();
  const std::map<std::string, Shape> expected{{"in_proj_qkv.weight", {32, 7}},
                                              {"in_proj_z.weight", {20, 7}},
                                              {"in_proj_b.weight", {2, 7}},
                                              {"in_proj_a.weight", {2, 7}},
                                              {"conv1d.weight", {32, 1, 3}},
                                              {"dt_bias", {2}},
                                              {"A_log", {2}},
                                              {"norm.weight", {10}},
                                              {"out_proj.weight", {7, 20}}};
  EXPECT_EQ(shapes, expected);
}

TEST(DeltaNet, MatchesTheComposedRecurrenceInEveryPrecision) {
  const test::State expected = train_delta_net<ComposedDeltaNet>({});
  // Each tolerance allows some dozens of roundings to the dtype.
  for (const auto& [how, tolerance] : {std::pair<DeltaNetTraining, double>{{}, 1e-5},
                                       {{.autocast = DType::kBFloat16}, 0.1},
                                       {{.precision = {DType::kFloat16}}, 0.02}}) {
    const test::State actual = train_delta_net<GatedDeltaNet>(how, kDeltaNet);
    for (const auto& [name, values] : expected) EXPECT_TRUE(nearly_equal(actual.at(name), values, tolerance)) << name;
  }
}

TEST(DeltaNet, RecomputationChangesNoBit) {
  EXPECT_EQ(train_delta_net<GatedDeltaNet>({.recompute = true}, kDeltaNet),
            train_delta_net<GatedDeltaNet>({}, kDeltaNet));
}

/// Runs `body` with a sharded layer.
void with_delta_net(const std::function<void(JobContext&, const Handle<GatedDeltaNet>&)>& body) {
  test::run_jobs(1, [&](Job& job) {
    JobContext context(job);
    const auto layer = make<GatedDeltaNet>(kDeltaNet);
    fully_shard(layer, context);
    body(context, layer);
  });
}

TEST(DeltaNet, AnEmptyBatchGivesGradientsOfZero) {
  with_delta_net([](JobContext& context, const Handle<GatedDeltaNet>& layer) {
    sum(layer(delta_net_input(context, 0, 5))).backward();
    const test::State gradients = test::gradients_of(context.job());
    EXPECT_EQ(gradients.size(), 9U);
    for (const auto& [name, values] : gradients) EXPECT_EQ(values, std::vector<float>(values.size())) << name;
  });
}

TEST(DeltaNet, ACacheGivesInPiecesWhatOnePassDoes) {
  with_delta_net([](JobContext& context, const Handle<GatedDeltaNet>& layer) {
    const NoGrad no_grad(context);
    const Variable x = delta_net_input(context, 2, 40);
    DeltaNetCache cache;
    std::vector<Variable> pieces;
    for (int64_t first = 0; const int64_t count : {35, 1, 0, 1, 3}) {
      DeltaNetCache moved = std::move(cache);
      pieces.push_back(layer(slice(x, std::exchange(first, first + count), count, 1), Documents(), &moved));
      cache = std::move(moved);
    }
    EXPECT_TRUE(nearly_equal(concatenate(pieces, 1).to_vector(), layer(x).to_vector(), 1e-5));
  });
}

/// A plan's stand-in has few long documents, where a real batch may have many short ones.
TEST(HostDeltaNet, ADryRunOfOneDocumentTakesTheMemoryOfARealRunOfMany) {
  const auto peak = [](Job& job, const std::vector<int64_t>& lengths) {
    JobContext context(job);
    const auto layer = make<GatedDeltaNet>(kDeltaNet);
    fully_shard(layer, context);
    sum(layer(delta_net_input(context, 1, 330), Documents(context, lengths))).backward();
    return job.peak_bytes();
  };
  const fsdp_options options{.device = {kDLCPU, 0}, .threads = 1};
  Job dry(DryRun{}, options);
  const int64_t planned = peak(dry, {330});
  const auto check = [&](Job& job) { EXPECT_EQ(peak(job, std::vector<int64_t>(10, 33)), planned); };
  Job::run_on_threads(1, check, options);
}

TEST(DeltaNet, RefusesWhatItCannotDo) {
  with_delta_net([](JobContext& context, const Handle<GatedDeltaNet>& layer) {
    const Variable x = delta_net_input(context, 1, 3);
    const Documents documents(context, std::vector<int64_t>{1, 2});
    DeltaNetCache cache;
    EXPECT_TRUE(test::fails_with([&] { layer(x, Documents(), &cache); }, {"under NoGrad"}));
    const NoGrad no_grad(context);
    EXPECT_TRUE(test::fails_with([&] { layer(x, documents, &cache); }, {"cannot take Documents"}));
    EXPECT_TRUE(test::fails_with([&] { layer(x, Documents(documents.ids())); }, {"from their lengths"}));
    EXPECT_TRUE(test::fails_with([&] { layer(delta_net_input(context, 3, 1), documents); }, {"[1, 3, width]"}));
    layer(x, Documents(), &cache);
    EXPECT_TRUE(test::fails_with([&] { layer(delta_net_input(context, 2, 1), Documents(), &cache); }, {"new batch"}));
  });
  const auto with = [](int64_t GatedDeltaNetOptions::*option, int64_t value) {
    GatedDeltaNetOptions options = kDeltaNet;
    options.*option = value;
    return [=] { make<GatedDeltaNet>(options); };
  };
  EXPECT_TRUE(test::fails_with(with(&GatedDeltaNetOptions::key_heads, 3), {"divides", "not 3 and 2"}));
  EXPECT_TRUE(test::fails_with(with(&GatedDeltaNetOptions::key_head_size, 129), {"from 1 to 128"}));
  EXPECT_TRUE(test::fails_with(with(&GatedDeltaNetOptions::convolution_size, 9), {"from 1 to 8"}));
}

}  // namespace
}  // namespace fsdp::nn
