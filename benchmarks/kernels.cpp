// The CPU's kernels on one thread, in fp32, at the sizes of the gpt-mini, gpt2 and resnet18 workloads.
#include "kernels/kernels.h"

#include "benchmarks/limits.h"
#include "kernels/cpu/backend.h"
#include "kernels/kernels.h"

namespace fsdp::benchmarks {
namespace {

constexpr int64_t kTokens = 1024;
constexpr int64_t kWidth = 384;

class Bench {
 public:
  explicit Bench(benchmark::State& state) : state_(state) {}

  operator Executor() const { return *backend_; }  // NOLINT(google-explicit-constructor)
  Backend& backend() const { return *backend_; }

  Tensor random(const Shape& shape) {
    Tensor values = Tensor::empty(backend_->device(), shape, DType::kFloat32);
    kernels::fill_random(*backend_, values, 0, {kernels::Random::Distribution::kNormal, 1, ++key_});
    return values;
  }

  /// Times `launch`, beside the limit that suits it. The timeline says how much work it is.
  template <class Launch>
  void run(const Launch& launch) {
    Timeline& timeline = backend_->device().timeline();
    timeline.set_recording(true);
    launch();
    timeline.set_recording(false);
    run_beside_limit(state_, timeline.collect().back().work, launch);
  }

 private:
  benchmark::State& state_;
  std::unique_ptr<Backend> backend_ = make_cpu_backend();
  uint64_t key_ = 0;
};

/// The three matmuls of a linear layer, which has range(0) rows and widens range(1) four times.
void matmul(benchmark::State& state) {
  Bench on(state);
  const Tensor x = on.random({state.range(0), state.range(1)});
  const Tensor weight = on.random({state.range(1), 4 * state.range(1)});
  const Tensor y = on.random({state.range(0), 4 * state.range(1)});
  on.run([&] {
    if (state.range(2) == 0) kernels::matmul(on, y, x, weight);
    if (state.range(2) == 1) kernels::matmul(on, x, y, weight, {.transpose_b = true});
    if (state.range(2) == 2) kernels::matmul(on, weight, x, y, {.transpose_a = true});
  });
}
BENCHMARK(matmul)
    ->ArgNames({"rows", "width", "pass"})
    ->ArgsProduct({{kTokens}, {kWidth}, {0, 1, 2}})
    ->ArgsProduct({{256}, {768}, {0, 1, 2}});

void attention(benchmark::State& state) {
  Bench on(state);
  const Tensor qkv = on.random({4, 256, 3 * kWidth});
  const Tensor y = on.random({4, 256, kWidth});
  const Tensor log_sum_exp = on.random({4, 6, 256});
  const auto forward = [&] { kernels::attention(on, y, log_sum_exp, qkv, {}); };
  if (state.range(0) == 0) return on.run(forward);
  forward();
  const Tensor dqkv = on.random(qkv.shape());
  const Tensor dy = on.random(y.shape());
  on.run([&] { kernels::attention_backward(on, dqkv, dy, y, log_sum_exp, qkv, {}); });
}
BENCHMARK(attention)->ArgName("backward")->DenseRange(0, 1);

void convolution(benchmark::State& state) {
  Bench on(state);
  const int64_t side = state.range(0);
  const int64_t channels = 1024 / side;
  const Tensor x = on.random({16, side, side, channels});
  const Tensor y = on.random(x.shape());
  const Tensor weight = on.random({channels, channels, 3, 3});
  const ConvolutionOptions options{.padding = 1};
  on.run([&] {
    if (state.range(1) == 0) kernels::convolution(on, y, x, weight, options);
    if (state.range(1) == 1) kernels::convolution_backward_input(on, x, y, weight, options);
    if (state.range(1) == 2) kernels::convolution_backward_weight(on, weight, y, x, options);
  });
}
BENCHMARK(convolution)->ArgNames({"side", "pass"})->ArgsProduct({{16, 4, 2}, {0, 1, 2}});

void gelu(benchmark::State& state) {
  Bench on(state);
  const Tensor x = on.random({kTokens, 4 * kWidth});
  const Tensor y = on.random(x.shape());
  on.run([&] { kernels::activate(on, y, x, Activation::kGeluTanh); });
}
BENCHMARK(gelu);

void layer_norm(benchmark::State& state) {
  Bench on(state);
  const Tensor x = on.random({kTokens, kWidth});
  const Tensor y = on.random(x.shape());
  const Tensor statistics = on.random({kTokens, 2});
  const Tensor weight = on.random({kWidth});
  on.run([&] { kernels::layer_norm(on, y, statistics, x, weight, weight, 1e-5F); });
}
BENCHMARK(layer_norm);

void cross_entropy(benchmark::State& state) {
  Bench on(state);
  const Tensor logits = on.random({256, 50257});
  const Tensor losses = on.random({256});
  const Tensor log_sum_exp = on.random({256});
  const Tensor targets = to_device(on.backend().device(), std::vector<int32_t>(256), {256});
  on.run([&] { kernels::cross_entropy(on, losses, log_sum_exp, logits, targets); });
}
BENCHMARK(cross_entropy);

void adamw(benchmark::State& state) {
  Bench on(state);
  const Shape shape{int64_t{1} << 23};
  const kernels::Update update{.weight = on.random(shape), .grad = on.random(shape)};
  const Tensor mean = on.random(shape);
  const Tensor variance = on.random(shape);
  kernels::fill(on, variance, 1);
  on.run([&] { kernels::adamw_step(on, update, mean, variance, AdamW{}, 1); });
}
BENCHMARK(adamw);

void gradient_norm(benchmark::State& state) {
  Bench on(state);
  const Tensor gradients = on.random({int64_t{1} << 24});
  const Tensor total = kernels::make_exact_total(on.backend());
  on.run([&] { kernels::add_to_norm(on, total, gradients); });
}
BENCHMARK(gradient_norm);

}  // namespace
}  // namespace fsdp::benchmarks
