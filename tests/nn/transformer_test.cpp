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

TEST_F(Transformer, AttentionNamesQueriesThatAreNotWholeHeads) {
  const Variable x(context(), std::vector<float>(6), {1, 2, 3});
  EXPECT_TRUE(test::fails_with([&] { attention(x, x, x, {.heads = 2}); }, {"2 heads", "[1, 2, 3]"}));
}

}  // namespace
}  // namespace fsdp::nn
