#include "kernels/batch_norm/batch_norm.h"
#include "kernels/distributions/distributions.h"
#include "kernels/kernels.h"
#include "tests/kernels/workbench.h"

namespace fsdp::test {
namespace {

using namespace kernels;

class KernelArguments : public Fp32Kernel {
 protected:
  Tensor half(const Shape& shape) { return blank(shape, DType::kBFloat16); }

  Backend& on_ = backend();
  const Tensor x_ = blank({2, 3});
  const Tensor row_ = blank({3});
  const Tensor pair_ = blank({2});
  const Tensor one_ = scalar(1);
};

TEST_F(KernelArguments, TensorsMustBeDefinedBoundAndWithinReach) {
  EXPECT_TRUE(fails_with([&] { fill(on_, {}, 1); }, {"fill: y is undefined"}));
  EXPECT_TRUE(fails_with([&] { fill(on_, ids({1}), 1); }, {"fill: y must be fp32, bf16 or fp16"}));
  const Space here = on_.device().space();
  const Tensor elsewhere(std::make_shared<Storage>(here == Space::kHost ? Space::kDevice : Space::kHost, 4), {}, kFp32);
  EXPECT_TRUE(fails_with([&] { copy(on_, one_, elsewhere); }, {"scale: x is in", "host memory", "device memory"}));
  const Tensor unbound(std::make_shared<Storage>(here, 4, [](int64_t) { return "head.bias is not gathered"; }), {},
                       kFp32);
  EXPECT_TRUE(fails_with([&] { copy(on_, one_, unbound); }, {"head.bias is not gathered"}));
}

TEST_F(KernelArguments, ElementwiseKernelsNameWhatDoesNotFit) {
  EXPECT_TRUE(fails_with([&] { copy(on_, row_, x_); }, {"scale", "y is [3]", "x is [2, 3]"}));
  EXPECT_TRUE(fails_with([&] { scale(on_, x_, x_, 1, pair_); }, {"scale: device_factor", "[2]"}));
  EXPECT_TRUE(fails_with([&] { add(on_, x_, x_, pair_); }, {"add", "a is [2, 3]", "b is [2]"}));
  EXPECT_TRUE(fails_with([&] { add(on_, row_, row_, x_); }, {"add", "a is [3]", "b is [2, 3]"}));
  EXPECT_TRUE(fails_with([&] { add(on_, x_, x_, half({3})); }, {"add: b must be fp32, not bf16"}));
  EXPECT_TRUE(fails_with([&] { activate(on_, row_, x_, Activation::kRelu); }, {"activate", "[3]", "[2, 3]"}));
  EXPECT_TRUE(fails_with([&] { activate_backward(on_, x_, row_, x_, Activation::kRelu); }, {"dy is [3]"}));
  EXPECT_TRUE(fails_with([&] { dropout(on_, x_, x_, {1}); }, {"dropout", "[0, 1), not 1"}));
  EXPECT_TRUE(fails_with([&] { fill_random(on_, half({2}), 0, {}); }, {"fill_random: y must be fp32"}));
  EXPECT_TRUE(fails_with([&] { fill_random(on_, x_, -1, {}); }, {"fill_random", "-1"}));
}

TEST_F(KernelArguments, LayersNameWhatDoesNotFit) {
  const Tensor c = blank({2, 2});
  EXPECT_TRUE(fails_with([&] { sum_rows(on_, pair_, x_); }, {"sum_rows", "[2]", "[2, 3]"}));
  EXPECT_TRUE(fails_with([&] { matmul(on_, x_, x_, x_); }, {"matmul: a [2, 3] times b [2, 3]"}));
  EXPECT_TRUE(fails_with([&] { matmul(on_, c, x_, x_, {true, false}); }, {"[2, 3] transposed", "c [2, 2]"}));
  EXPECT_TRUE(fails_with([&] { matmul(on_, half({2, 2}), x_, x_, {false, true}); }, {"matmul: c must be fp32"}));
  EXPECT_TRUE(fails_with([&] { matmul(on_, c, x_, x_, {false, true, row_}); }, {"bias is [3]"}));
  EXPECT_TRUE(fails_with([&] { matmul(on_, {c, Write::kAdd}, x_, x_, {false, true, pair_}); }, {"overwritten"}));
  EXPECT_TRUE(fails_with([&] { layer_norm(on_, x_, pair_, x_, row_, row_, 1); }, {"layer_norm: statistics", "4"}));
  EXPECT_TRUE(fails_with([&] { layer_norm(on_, x_, c, x_, pair_, row_, 1); }, {"weight is [2]"}));
  EXPECT_TRUE(fails_with([&] { layer_norm_backward(on_, {}, {}, pair_, x_, x_, c, row_); }, {"dbias is [2]"}));
  EXPECT_TRUE(fails_with([&] { embedding(on_, x_, x_, ids({0})); }, {"embedding", "a row for each id"}));
  EXPECT_TRUE(fails_with([&] { embedding(on_, x_, x_, pair_); }, {"embedding: ids must be int32"}));
  EXPECT_TRUE(fails_with([&] { embedding_backward(on_, c, x_, ids({0, 1})); }, {"dtable is [2, 2]"}));
}

TEST_F(KernelArguments, AttentionNamesWhatDoesNotFit) {
  const Tensor y = blank({1, 2, 4});
  const Tensor qkv = blank({1, 2, 12});
  const Tensor sums = blank({1, 2, 2});
  EXPECT_TRUE(fails_with([&] { attention(on_, y, sums, y, {}); }, {"attention: qkv is [1, 2, 4]"}));
  EXPECT_TRUE(fails_with([&] { attention(on_, y, blank({1, 3, 2}), qkv, {}); }, {"log_sum_exp is [1, 3, 2]"}));
  EXPECT_TRUE(fails_with([&] { attention(on_, y, blank({1, 0, 2}), qkv, {}); }, {"H > 0"}));
  EXPECT_TRUE(fails_with([&] { attention(on_, y, sums, qkv, {{-0.5f}}); }, {"probability", "-0.5"}));
  EXPECT_TRUE(fails_with([&] { attention_backward(on_, y, y, y, sums, qkv, {}); }, {"dqkv is [1, 2, 4]"}));
  EXPECT_TRUE(fails_with([&] { attention(on_, y, blank({1, 4, 2}), blank({1, 2, 10}), {}); }, {"G divides H"}));
}

TEST_F(KernelArguments, LlamasKernelsNameWhatDoesNotFit) {
  EXPECT_TRUE(fails_with([&] { rms_norm(on_, x_, row_, x_, row_, 1); }, {"rms_norm: inverse_rms", "[3]"}));
  EXPECT_TRUE(fails_with([&] { rms_norm(on_, x_, pair_, x_, pair_, 1); }, {"weight is [2]"}));
  EXPECT_TRUE(fails_with([&] { rms_norm_backward(on_, {}, pair_, x_, x_, pair_, row_); }, {"dweight is [2]"}));
  EXPECT_TRUE(fails_with([&] { glu(on_, x_, {x_, row_}, Gate::kSilu); }, {"glu: up is [3]"}));
  EXPECT_TRUE(fails_with([&] { glu(on_, x_, {x_}, Gate::kSilu); }, {"twice as wide"}));
  EXPECT_TRUE(fails_with([&] { glu_backward(on_, {x_, row_}, x_, {x_, x_}, Gate::kSilu); }, {"dup is [3]"}));
  const Tensor q = blank({1, 2, 4});
  const Tensor angles = blank({2, 2});
  EXPECT_TRUE(fails_with([&] { rope(on_, q, q, x_, 4); }, {"rope", "even number", "not 3"}));
  EXPECT_TRUE(fails_with([&] { rope(on_, q, q, blank({2, 4}), 2); }, {"head size of 2, not 4"}));
  EXPECT_TRUE(fails_with([&] { rope(on_, q, q, angles, 3); }, {"heads of size 3", "[1, 2, 4]"}));
  EXPECT_TRUE(fails_with([&] { rope(on_, q, q, blank({3, 2}), 2); }, {"angles is [3, 2]", "each position"}));
  EXPECT_TRUE(fails_with([&] { rope(on_, half({1, 2, 4}), q, angles, 2); }, {"y must be fp32"}));
  EXPECT_TRUE(fails_with([&] { rope_backward(on_, x_, q, angles, 2); }, {"rope_backward: dx is [2, 3]"}));
}

TEST_F(KernelArguments, LossesSumsAndOptimizersNameWhatDoesNotFit) {
  const Tensor targets = ids({0, 1});
  EXPECT_TRUE(fails_with([&] { cross_entropy(on_, pair_, pair_, x_, ids({0})); }, {"a target for each row"}));
  EXPECT_TRUE(fails_with([&] { cross_entropy(on_, pair_, pair_, blank({2, 0}), targets); }, {"a class"}));
  EXPECT_TRUE(fails_with([&] { cross_entropy_backward(on_, x_, row_, x_, pair_, targets); }, {"dloss", "[3]"}));
  EXPECT_TRUE(fails_with([&] { squared_error(on_, pair_, x_, row_); }, {"squared_error: target is [3]"}));
  EXPECT_TRUE(fails_with([&] { squared_error_backward(on_, row_, one_, x_, x_); }, {"dx is [3]"}));
  EXPECT_TRUE(fails_with([&] { add_to_norm(on_, one_, x_); }, {"add_to_norm: total must be int64"}));
  EXPECT_TRUE(fails_with([&] { total(on_, one_, half({2})); }, {"total: x must be fp32"}));
  EXPECT_TRUE(fails_with([&] { clip_factor(on_, one_, one_, make_exact_total(on_), -1); }, {"max_norm", "-1"}));
  EXPECT_TRUE(fails_with([&] { adamw_step(on_, {x_, x_}, x_, x_, {}, 0); }, {"steps count from 1"}));
  EXPECT_TRUE(fails_with([&] { adamw_step(on_, {x_, x_}, x_, x_, {.beta2 = 1}, 1); }, {"betas"}));
  EXPECT_TRUE(fails_with([&] { adamw_step(on_, {x_, x_}, x_, row_, {}, 1); }, {"adamw_step: variance", "[3]"}));
  EXPECT_TRUE(fails_with([&] { sgd_step(on_, {x_, x_, {}, row_}, {}, {}); }, {"sgd_step: copy is [3]"}));
  EXPECT_TRUE(fails_with([&] { sgd_step(on_, {x_, x_}, {}, {.momentum = 0.5}); }, {"needs a velocity"}));
}

TEST_F(KernelArguments, ConvolutionsNameWhatDoesNotFit) {
  const Tensor x = blank({1, 4, 5, 6});
  const Tensor weight = blank({2, 6, 3, 3});
  const Tensor y = blank({1, 2, 3, 2});
  EXPECT_TRUE(fails_with([&] { convolution(on_, y, x_, weight, {}); }, {"[batch, height, width, channels]", "[2, 3]"}));
  EXPECT_TRUE(fails_with([&] { convolution(on_, y, x, weight, {.groups = 2}); }, {"[2, 6, 3, 3] in 2 group(s)"}));
  EXPECT_TRUE(fails_with([&] { convolution(on_, y, x, weight, {.groups = 0}); }, {"in 0 group(s)"}));
  EXPECT_TRUE(fails_with([&] { convolution(on_, y, x, weight, {.stride = {1, 0}}); }, {"width", "stride 0"}));
  EXPECT_TRUE(fails_with([&] { convolution(on_, y, x, weight, {.padding = -1}); }, {"height", "padding -1"}));
  EXPECT_TRUE(fails_with([&] { convolution(on_, y, x, weight, {.dilation = 2}); }, {"height of 4", "larger images"}));
  EXPECT_TRUE(fails_with([&] { convolution(on_, x, x, weight, {}); }, {"y must be [1, 2, 3, 2], not [1, 4, 5, 6]"}));
  EXPECT_TRUE(fails_with([&] { convolution(on_, y, x, half(weight.shape()), {}); }, {"weight must be fp32, not bf16"}));
  EXPECT_TRUE(fails_with([&] { convolution_backward_input(on_, x, x, weight, {}); }, {"dy must be [1, 2, 3, 2]"}));
  EXPECT_TRUE(fails_with([&] { convolution_backward_weight(on_, half(weight.shape()), y, x, {}); },
                         {"dweight must be fp32, not bf16"}));
}

TEST_F(KernelArguments, PoolsAndGatesNameWhatDoesNotFit) {
  const Tensor x = blank({1, 17, 17, 2});
  const Tensor y = blank({1, 1, 1, 2});
  EXPECT_TRUE(fails_with([&] { average_pool(on_, y, x, {.size = 3, .padding = 2}); }, {"more than half"}));
  EXPECT_TRUE(fails_with([&] { average_pool(on_, y, x, {.size = 18}); }, {"height of 17", "larger images"}));
  EXPECT_TRUE(fails_with([&] { average_pool_backward(on_, x, y, {}); }, {"dy must be [1, 8, 8, 2]"}));
  EXPECT_TRUE(fails_with([&] { max_pool(on_, y, half(y.shape()), x, {.size = 17}); }, {"256 places", "two steps"}));
  EXPECT_TRUE(fails_with([&] { max_pool(on_, y, y, x, {.size = 16}); }, {"winners must be bf16"}));
  EXPECT_TRUE(fails_with([&] { max_pool_backward(on_, x, y, half({2}), {.size = 16}); }, {"winners is [2]"}));
  EXPECT_TRUE(fails_with([&] { gate_channels(on_, x, x, x_); }, {"gate is [2, 3]", "[batch, channels]"}));
  EXPECT_TRUE(fails_with([&] { gate_channels_backward(on_, x, x_, x, x, blank({1, 2})); }, {"dgate is [2, 3]"}));
  EXPECT_TRUE(fails_with([&] { copy_image_rows(on_, y, 0, x, 0, 1); }, {"differ in height alone"}));
  EXPECT_TRUE(fails_with([&] { copy_image_rows(on_, x, 16, x, 0, 2); }, {"2 rows", "do not fit from row 16"}));
}

TEST_F(KernelArguments, BatchNormAndDistributionsNameWhatDoesNotFit) {
  const Tensor moments = blank({moments_numel(3)});
  const Tensor statistics = blank({statistics_numel(3)});
  EXPECT_TRUE(fails_with([&] { channel_moments(on_, row_, x_); }, {"moments must have 8 element(s)"}));
  EXPECT_TRUE(fails_with([&] { channel_moments(on_, pair_, blank({2, 0})); }, {"no channels"}));
  EXPECT_TRUE(fails_with([&] { merge_moments(on_, row_, {}, moments, 0); }, {"for the same channels"}));
  EXPECT_TRUE(fails_with([&] { merge_moments(on_, statistics, {pair_, pair_}, moments, 0); }, {"running.mean is [2]"}));
  EXPECT_TRUE(fails_with([&] { merge_moments(on_, statistics, {row_}, moments, 0); }, {"variance is undefined"}));
  EXPECT_TRUE(fails_with([&] { fixed_statistics(on_, statistics, row_, pair_, 0); }, {"variance is [2]"}));
  EXPECT_TRUE(fails_with([&] { batch_norm(on_, x_, x_, statistics, pair_, row_); }, {"weight is [2]"}));
  EXPECT_TRUE(fails_with([&] { batch_norm(on_, x_, x_, statistics, row_, half({3})); }, {"bias must be fp32"}));
  EXPECT_TRUE(fails_with([&] { batch_norm_sums(on_, row_, x_, x_, statistics); }, {"sums must have 6"}));
  EXPECT_TRUE(fails_with([&] { batch_norm_backward(on_, x_, x_, statistics, row_, x_); }, {"sums is undefined"}));
  EXPECT_TRUE(fails_with([&] { log_softmax(on_, x_, half({2, 3}), 1); }, {"log_softmax: x must be fp32"}));
  EXPECT_TRUE(fails_with([&] { log_softmax(on_, x_, x_, 1, pair_); }, {"shift must have 3"}));
  EXPECT_TRUE(fails_with([&] { log_sum_exp_columns(on_, row_, x_, 0); }, {"must be positive"}));
  EXPECT_TRUE(fails_with([&] { soft_cross_entropy(on_, row_, x_, x_); }, {"losses must have 2"}));
  EXPECT_TRUE(fails_with([&] { soft_cross_entropy_backward(on_, x_, pair_, x_, x_, 1); }, {"dloss must have 1"}));
}

}  // namespace
}  // namespace fsdp::test
