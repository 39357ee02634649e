#include "fsdp/nn/transformer.h"

#include <cmath>

#include "fsdp/nn/functional.h"
#include "nn/autograd.h"
#include "tests/support/expect.h"
#include "tests/support/ranks.h"

namespace fsdp::nn {
namespace {

using Inputs = std::vector<Variable>;

class Transformer : public testing::Test {
 protected:
  Context& context() { return context_; }
  std::vector<float> read(const Tensor& tensor) { return to_host<float>(context_.device(), tensor); }

  /// Compares every element of each input's gradient with central differences of a weighted sum of the result.
  void expect_gradients(const std::vector<Shape>& shapes, const std::function<Variable(const Inputs&)>& function) {
    Inputs inputs;
    for (const Shape& shape : shapes) {
      const std::vector<float> values = test::random_floats(shape.numel(), inputs.size(), 0.7F);
      inputs.push_back(Variable::leaf({context_, values, shape}));
    }
    const auto loss_at = [&](const Inputs& at) {
      context_.seed_dropout(3, 0);
      const Variable y = function(at);
      const Shape row{1, y.shape().numel()};
      return linear(reshape(y, row), Variable(context_, test::random_floats(row.numel(), 50), row));
    };
    loss_at(inputs).backward();

    constexpr float kStep = 0x1p-7F;
    for (size_t i = 0; i < shapes.size(); ++i) {
      const auto moved_by = [&](int64_t element, float step) {
        std::vector<float> point = read(value_of(inputs[i]));
        point[element] += step;
        Inputs moved = inputs;
        moved[i] = Variable(context_, point, shapes[i]);
        return static_cast<double>(loss_at(moved).item());
      };
      std::vector<double> slopes(shapes[i].numel());
      for (int64_t at = 0; at < shapes[i].numel(); ++at) {
        slopes[at] = (moved_by(at, kStep) - moved_by(at, -kStep)) / (2 * kStep);
      }
      // The difference's error is the step squared, and a few roundings of a loss below 16 over the step.
      EXPECT_TRUE(test::all_close(read(value_of(inputs[i].grad())), slopes, 1e-3, 5e-4)) << "input " << i;
    }
  }

 private:
  std::unique_ptr<Backend> backend_ = test::open_backend();
  Context context_{*backend_};
};

TEST_F(Transformer, RmsNorm) {
  expect_gradients({{3, 7}, {7}}, [](const Inputs& x) { return rms_norm(x[0], x[1], 1e-2F) + x[0]; });
}

TEST_F(Transformer, RmsNormAddsItsOffsetToTheWeight) {
  expect_gradients({{3, 7}, {7}}, [&](const Inputs& x) {
    Variable y = rms_norm(x[0], x[1], 1e-2F, 1);
    EXPECT_EQ(y.to_vector(), rms_norm(x[0], x[1] + 1, 1e-2F).to_vector());
    return y;
  });
}

TEST_F(Transformer, GegluOfPackedHalves) {
  expect_gradients({{2, 6}}, [](const Inputs& x) { return glu(x[0], Gate::kGeluTanh); });
}

TEST_F(Transformer, SwigluOfTwoInputsAndOfOne) {
  expect_gradients({{2, 5}, {2, 5}}, [](const Inputs& x) { return swiglu(x[0], x[1]) + swiglu(x[1], x[1]); });
}

TEST_F(Transformer, GroupedAttentionWithAndWithoutDropout) {
  const RopeAngles angles = RopeTable::from_frequencies(2, {0.9}).angles(context(), 3);
  for (const float dropout : {0.0F, 0.3F}) {
    expect_gradients({{1, 3, 8}, {1, 3, 4}, {1, 3, 4}}, [&](const Inputs& x) {
      return attention(rope(x[0], angles), rope(x[1], angles), x[2], {.heads = 4, .dropout = dropout});
    });
  }
}

TEST_F(Transformer, AnglesAreExactFarIntoAContextAndServeAShorterOneAfterwards) {
  const RopeTable table(4, 1e6);
  const Variable ones(context(), std::vector<float>{1, 1, 0, 0}, {1, 1, 4});
  for (const int64_t length : {3, 100'001, 2}) {
    const std::vector<float> last = rope(ones, table.angles(context(), 1, length - 1)).to_vector();
    const auto position = static_cast<double>(length - 1);
    const std::vector expected{std::cos(position), std::cos(position / 1000), std::sin(position),
                               std::sin(position / 1000)};
    EXPECT_TRUE(test::all_close(last, expected, 0, 6e-8));
  }
}

TEST_F(Transformer, AutocastNormalisesInFp32AndAttendsInItsOwnDtype) {
  const Variable x(context(), test::random_floats(12, 1), {1, 3, 4});
  const Variable weight(context(), test::random_floats(4, 2), {4});
  const Variable half = cast(x, DType::kBFloat16);
  const auto values = [&](const Variable& y) { return read(value_of(cast(y, DType::kFloat32))); };
  const std::vector<float> normal = values(rms_norm(cast(half, DType::kFloat32), weight, 1e-2F));
  const std::vector<float> mixed = values(attention(half, half, half, {.heads = 2}));

  const Autocast autocast(context(), DType::kBFloat16);
  EXPECT_EQ(read(value_of(rms_norm(half, weight, 1e-2F))), normal);
  EXPECT_EQ(values(attention(x, half, x, {.heads = 2})), mixed);
  EXPECT_EQ(values(swiglu(half, x)), values(swiglu(cast(half, DType::kFloat32), x)));
}

TEST_F(Transformer, AttentionWithEveryOptionHasTheGradientsOfItsResult) {
  const Variable documents(context(), std::vector<int32_t>{4, 4, 4, 4, 7}, {1, 5});
  const RopeAngles angles = RopeTable(3, 10, /*rotated=*/2).angles(context(), 4, /*offset=*/1);
  const AttentionOptions options{.heads = 2, .causal = false, .scale = 0.8F, .window = 3, .documents = documents};
  expect_gradients({{1, 4, 6}, {1, 5, 3}, {1, 5, 3}},
                   [&](const Inputs& x) { return attention(rope(x[0], angles), x[1], x[2], options); });
}

/// Equal scores make each result the mean of the values that its query sees.
TEST_F(Transformer, AttentionAveragesTheKeysThatItsOptionsAllow) {
  const Variable zeros(context(), std::vector<float>(4), {1, 4, 1});
  const Variable v(context(), std::vector<float>{1, 3, 8, 12}, {1, 4, 1});
  const Variable documents(context(), std::vector<int32_t>{5, 5, 0, 5}, {1, 4});
  const auto gives = [&](const AttentionOptions& options, const std::vector<double>& expected) {
    return test::all_close(attention(zeros, zeros, v, options).to_vector(), expected, 1e-6, 0);
  };
  EXPECT_TRUE(gives({.heads = 1}, {1, 2, 4, 6}));
  EXPECT_TRUE(gives({.heads = 1, .causal = false}, {6, 6, 6, 6}));
  EXPECT_TRUE(gives({.heads = 1, .window = 2}, {1, 2, 5.5, 10}));
  EXPECT_TRUE(gives({.heads = 1, .causal = false, .window = 2}, {2, 4, 23.0 / 3, 10}));
  EXPECT_TRUE(gives({.heads = 1, .causal = false, .documents = documents}, {2, 2, 8, 12}));
}

/// Tokens `first` to `first + count` of each sequence.
Variable tokens_of(const Variable& x, int64_t first, int64_t count) {
  const Shape& shape = x.shape();
  const std::vector<float> all = x.to_vector();
  std::vector<float> some;
  for (int64_t sample = 0; sample < shape[0]; ++sample) {
    const auto start = all.begin() + (sample * shape[1] + first) * shape[2];
    some.insert(some.end(), start, start + count * shape[2]);
  }
  return cast(Variable(x.context(), some, shape.with(1, count)), x.dtype());
}

TEST_F(Transformer, DecodingWithAKvCacheMatchesTheFullForward) {
  constexpr int64_t kLength = 75;
  const NoGrad inference(context());
  const RopeTable table(8);
  // The second sequence is padded on the left, with a document of its own.
  const auto documents = [&](int64_t length) {
    std::vector<int32_t> ids(2 * length);
    std::fill_n(ids.begin() + length, 3, -1);
    return Variable(context(), ids, {2, length});
  };
  KvCache cache;
  for (const auto& [dtype, masked] :
       {std::pair{DType::kFloat32, false}, {DType::kFloat32, true}, {DType::kBFloat16, false}}) {
    const auto random = [&, type = dtype](int64_t width, uint64_t seed) {
      return cast(Variable(context(), test::random_floats(2 * kLength * width, seed), {2, kLength, width}), type);
    };
    const Variable q = random(16, 1), k = random(8, 2), v = random(8, 3);
    const auto run = [&, with_masks = masked](int64_t first, int64_t count, KvCache* into) {
      const RopeAngles angles = table.angles(context(), count, first);
      AttentionOptions options{.heads = 2, .cache = into};
      if (with_masks) {
        options.window = 6;
        options.documents = documents(first + count);
      }
      return attention(rope(tokens_of(q, first, count), angles), rope(tokens_of(k, first, count), angles),
                       tokens_of(v, first, count), options);
    };
    const Variable full = run(0, kLength, nullptr);
    const auto expect_next = [&, type = dtype](int64_t count) {
      const int64_t first = cache.length();
      const std::vector<float> expected = tokens_of(full, first, count).to_vector();
      // In bf16 a GPU rounds its probabilities on one path and not on the other, and they weigh values up to 4.
      EXPECT_TRUE(test::all_close(run(first, count, &cache).to_vector(),
                                  std::vector<double>(expected.begin(), expected.end()), 0,
                                  type == DType::kFloat32 ? 2e-6 : 4 * 0x1p-7))
          << first;
      EXPECT_EQ(cache.length(), first + count);
    };
    for (const int64_t count : {4, 1, 1, 1, 1, 1, 54, 1, 1, 0, 9, 1}) expect_next(count);
    cache.truncate(10);
    expect_next(2);
    cache.truncate(0);
  }
}

TEST_F(Transformer, ExplicitPositionsGiveEachSequenceItsOwnAngles) {
  const RopeTable table(4);
  const Variable x(context(), test::random_floats(16, 1), {2, 2, 4});
  const Variable positions(context(), std::vector<int32_t>{0, 1, 7, 8}, {2, 2});
  const Variable turned = rope(x, table.angles(positions, 9));
  for (const int64_t sample : {0, 1}) {
    EXPECT_EQ(slice(turned, sample, 1).to_vector(),
              rope(slice(x, sample, 1), table.angles(context(), 2, 7 * sample)).to_vector());
  }
}

TEST_F(Transformer, AttentionNamesOptionsThatDoNotFit) {
  const Variable x(context(), std::vector<float>(12), {1, 2, 6});
  const Variable narrow(context(), std::vector<float>(8), {1, 2, 4});
  const Variable shorter = tokens_of(x, 0, 1);
  const auto refuses = [&](const Variable& keys, const AttentionOptions& options, std::string_view message) {
    return test::fails_with([&] { attention(x, keys, keys, options); }, {message});
  };
  EXPECT_TRUE(refuses(x, {}, "{.heads = 8}"));
  EXPECT_TRUE(refuses(x, {.heads = 4}, "4 heads needs queries"));
  EXPECT_TRUE(refuses(narrow, {.heads = 3}, "G divides"));
  EXPECT_TRUE(refuses(cast(x, DType::kBFloat16), {.heads = 1}, "use Autocast"));
  EXPECT_TRUE(refuses(x, {.heads = 1, .scale = 0.0F}, "positive and finite"));
  EXPECT_TRUE(refuses(x, {.heads = 1, .window = 0}, "window of at least 1"));
  EXPECT_TRUE(refuses(x, {.heads = 1, .documents = x}, "[1, 2], not [1, 2, 6]"));
  EXPECT_TRUE(refuses(shorter, {.heads = 1}, "2 queries for 1 keys"));
  EXPECT_TRUE(refuses(tokens_of(x, 0, 0), {.heads = 1, .causal = false}, "no keys"));

  KvCache cache;
  EXPECT_TRUE(refuses(x, {.heads = 1, .cache = &cache}, "NoGrad"));
  const NoGrad inference(context());
  attention(narrow, narrow, narrow, {.heads = 1, .cache = &cache});
  EXPECT_TRUE(refuses(x, {.heads = 1, .cache = &cache}, "holds keys of [1, 2, 4]"));
  EXPECT_TRUE(refuses(narrow, {.heads = 3, .cache = &cache}, "G divides"));
  EXPECT_EQ(cache.length(), 2);
  EXPECT_TRUE(test::fails_with([&] { cache.truncate(3); }, {"2 tokens", "to 3"}));
}

TEST_F(Transformer, RopeNamesSizesThatDoNotFit) {
  const Variable x(context(), std::vector<float>(12), {1, 2, 6});
  EXPECT_TRUE(test::fails_with([] { static_cast<void>(RopeTable(5)); }, {"5 elements", "even"}));
  EXPECT_TRUE(test::fails_with([] { RopeTable::from_frequencies(2, {1, 2}); }, {"4 elements", "size 2"}));
  EXPECT_TRUE(test::fails_with([&] { rope(x, RopeTable(4).angles(context(), 2)); }, {"size 4", "[1, 2, 6]"}));
  EXPECT_TRUE(test::fails_with([&] { rope(x, RopeTable(6).angles(context(), 3)); }, {"each position"}));
  EXPECT_TRUE(test::fails_with([&] { RopeTable(6).angles(x, 3); }, {"int32"}));
}

}  // namespace
}  // namespace fsdp::nn
