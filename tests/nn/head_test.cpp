// The head and its loss in chunks, against the definition in fp64.
#include <cmath>
#include <numeric>
#include <random>

#include "fsdp/nn/functional.h"
#include "nn/autograd.h"
#include "tests/support/expect.h"
#include "tests/support/ranks.h"

namespace fsdp::nn {
namespace {

struct HeadCase {
  /// Returns the loss, and fills in the gradients of x, the weight and the bias.
  double solve(std::array<std::vector<double>, 3>& gradients) const {
    gradients = {std::vector<double>(x.size()), std::vector<double>(weight.size()), std::vector<double>(classes)};
    const auto at = [&](int64_t label, int64_t i) {
      return options.layout == WeightLayout::kOutIn ? label * width + i : i * classes + label;
    };
    double loss = 0;
    for (int64_t row = 0; row < std::ssize(ids); ++row) {
      if (ids[row] < 0) continue;
      std::vector<double> odds(bias.begin(), bias.end());
      for (int64_t i = 0; i < classes * width; ++i)
        odds[i / width] += double{x[row * width + i % width]} * weight[at(i / width, i % width)];
      for (double& each : odds) each = std::exp(each);
      const double sum = std::reduce(odds.begin(), odds.end());
      loss -= std::log(odds[ids[row]] / sum);
      for (int64_t label = 0; label < classes; ++label) {
        const double slope = odds[label] / sum - (label == ids[row] ? 1 : 0);
        gradients[2][label] += slope;
        for (int64_t i = 0; i < width; ++i) {
          gradients[0][row * width + i] += slope * weight[at(label, i)];
          gradients[1][at(label, i)] += slope * x[row * width + i];
        }
      }
    }
    return loss;
  }

  int64_t width, classes;
  HeadOptions options;
  bool lists_rows;
  std::vector<float> x, weight, bias;
  std::vector<int32_t> ids, rows;
};

/// There are from no chunks to five, and the last is usually short.
HeadCase random_head_case(uint64_t seed) {
  std::mt19937_64 random(seed);
  const auto pick = [&](std::initializer_list<int64_t> choices) { return choices.begin()[random() % choices.size()]; };
  HeadCase c{.width = pick({1, 5, 8}),
             .classes = pick({2, 13, 32}),
             .options = {.timing = seed % 2 == 0 ? LossTiming::kInForward : LossTiming::kInBackward,
                         .layout = pick({0, 1}) == 0 ? WeightLayout::kOutIn : WeightLayout::kInOut,
                         .chunk_bytes = pick({0, 0, 1 << 20})},
             .lists_rows = seed % 4 < 2};
  const int64_t tokens = pick({0, 1, 8, 9, 16, 37});
  c.x = test::random_floats(tokens * c.width, seed, 0.7F);
  c.weight = test::random_floats(c.classes * c.width, seed + 100, 0.7F);
  c.bias = test::random_floats(c.classes, seed + 200);
  c.ids = test::random_ids(tokens, static_cast<int32_t>(c.classes), seed);
  for (int32_t row = 0; row < tokens; ++row) {
    if (random() % 3 == 0) c.ids[row] = kIgnoreTarget;
    if (c.ids[row] >= 0) c.rows.push_back(row);
  }
  return c;
}

class Head : public testing::Test {
 protected:
  Context& context() { return context_; }
  Variable leaf(const std::vector<float>& values, const Shape& shape) {
    return Variable::leaf({context_, values, shape});
  }

 private:
  std::unique_ptr<Backend> backend_ = test::open_backend();
  Context context_{*backend_};
};

TEST_F(Head, GivesTheLossAndGradientsOfWholeLogitsInAnyChunks) {
  for (uint64_t seed = 0; seed < 48; ++seed) {
    SCOPED_TRACE(seed);
    const HeadCase c = random_head_case(seed);
    const int64_t tokens = std::ssize(c.ids);
    const Shape matrix =
        c.options.layout == WeightLayout::kOutIn ? Shape{c.classes, c.width} : Shape{c.width, c.classes};
    const std::array inputs{leaf(c.x, {1, tokens, c.width}), leaf(c.weight, matrix), leaf(c.bias, {c.classes})};
    Targets targets{{context(), c.ids, {1, tokens}}};
    if (c.lists_rows) targets.rows = {context(), c.rows, {std::ssize(c.rows)}};
    std::array<std::vector<double>, 3> gradients;
    const double expected = c.solve(gradients);

    // The second pass adds to the gradients of the first.
    for (const float factor : {0.25F, 0.75F}) {
      const Variable loss = linear_cross_entropy_sum(inputs[0], inputs[1], inputs[2], targets, c.options);
      loss.backward(factor);
      EXPECT_NEAR(loss.item(), expected, 1e-6 * (1 + expected));
    }
    for (size_t i = 0; i < inputs.size(); ++i) {
      EXPECT_TRUE(test::all_close(inputs[i].grad().to_vector(), gradients[i], 1e-5, 1e-5)) << "input " << i;
    }
  }
}

TEST_F(Head, ALossThatBackwardComputesCannotBeUsedBeforeItButNeedsNoneUnderNoGrad) {
  const Variable x = leaf({1}, {1, 1}), weight = leaf({0, 0}, {2, 1});
  const Targets targets{{context(), std::vector<int32_t>{1}, {1}}};
  const auto late = [&] { return linear_cross_entropy_sum(x, weight, {}, targets, {LossTiming::kInBackward}); };
  EXPECT_TRUE(test::fails_with([&] { late().item(); }, {"before its backward pass", "kInForward"}));
  EXPECT_TRUE(test::fails_with([&] { late() * 2.0F; }, {"before its backward pass"}));
  const NoGrad no_grad(context());
  EXPECT_NEAR(late().item(), std::log(2), 1e-6);
}

TEST_F(Head, RefusesTargetsThatDoNotFit) {
  const Variable x = leaf({1, 2}, {2, 1}), weight = leaf({0, 0}, {2, 1});
  const Variable one(context(), std::vector<int32_t>{1}, {1}), two(context(), std::vector<int32_t>{1, 0}, {1, 2});
  EXPECT_TRUE(test::fails_with([&] { linear_cross_entropy_sum(x, weight, {}, {one}); }, {"target for each row"}));
  EXPECT_TRUE(test::fails_with([&] { linear_cross_entropy_sum(x, weight, {}, {two, two}); }, {"int32 vector"}));
}

}  // namespace
}  // namespace fsdp::nn
