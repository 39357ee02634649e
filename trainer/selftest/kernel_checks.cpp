// All kernels but vision's, at the shapes of a GPT-2 124M block where there are enough rows, and narrower otherwise.
#include <algorithm>

#include "runtime/arithmetic.h"
#include "trainer/selftest/check.h"

namespace fsdp::trainer::selftest {
namespace {

namespace k = kernels;

constexpr int64_t kHeadSize = 64;
constexpr k::DropoutMask kMask{.probability = 0.1F, .key = 1};

int64_t width(const Bench& b) { return std::min<int64_t>(round_up(b.rows, kHeadSize), 768); }
Shape narrow(const Bench& b) { return {b.rows, width(b)}; }
Shape wide(const Bench& b) { return {b.rows, 4 * width(b)}; }
/// Odd, like GPT-2's.
int64_t vocabulary(const Bench& b) { return 8 * width(b) + 17; }

/// y = f(x) on the widest activation.
Check map(std::string_view name, void (*kernel)(Backend&, const Tensor& y, const Tensor& x)) {
  return {name, [kernel](Bench& b) -> Operation {
            const Tensor x = b.random(wide(b));
            const Tensor y = b.zeros(wide(b));
            return {[=, &b] { kernel(b.backend, y, x); }, {y}, {x}};
          }};
}

Operation fill(Bench& b) {
  const Tensor y = b.zeros(wide(b));
  return {[=, &b] { k::fill(b.backend, y, 0.5F); }, {y}};
}

Operation fill_random(Bench& b) {
  const Tensor y = b.floats(wide(b));
  return {[=, &b] { k::fill_random(b.backend, y, 3, {.key = 2}); }, {y}};
}

Operation sum_rows(Bench& b) {
  const Tensor x = b.random(wide(b));
  const Tensor y = b.floats({x.shape().columns()});
  return {[=, &b] { k::sum_rows(b.backend, y, x); }, {y}, {x}};
}

double linear_flops(const Bench& b) { return 2 * static_cast<double>(wide(b).numel() * width(b)); }

Operation linear(Bench& b) {
  const Tensor x = b.random(narrow(b));
  const Tensor weight = b.random({4 * width(b), width(b)}, 0.05F);
  const Tensor bias = b.random({4 * width(b)});
  const Tensor y = b.zeros(wide(b));
  return {
      [=, &b] { k::matmul(b.backend, y, x, weight, {.transpose_b = true, .bias = bias}); }, {y}, {}, linear_flops(b)};
}

Operation linear_gelu(Bench& b) {
  const Tensor x = b.random(narrow(b));
  const Tensor weight = b.random({4 * width(b), width(b)}, 0.05F);
  const Tensor y = b.zeros(wide(b));
  const k::MatmulOptions options{.transpose_b = true, .bias = b.random({4 * width(b)}), .activated = b.zeros(wide(b))};
  return {[=, &b] { k::matmul(b.backend, y, x, weight, options); }, {y, options.activated}, {}, linear_flops(b)};
}

Operation linear_residual(Bench& b) {
  const Tensor x = b.random(wide(b));
  const Tensor weight = b.random({width(b), 4 * width(b)}, 0.05F);
  const Tensor y = b.zeros(narrow(b));
  const k::MatmulOptions options{.transpose_b = true, .bias = b.random({width(b)}), .residual = b.random(narrow(b))};
  return {[=, &b] { k::matmul(b.backend, y, x, weight, options); }, {y}, {}, linear_flops(b)};
}

Operation linear_input_grad(Bench& b) {
  const Tensor dy = b.random(wide(b));
  const Tensor weight = b.random({4 * width(b), width(b)}, 0.05F);
  const Tensor dx = b.zeros(narrow(b));
  return {[=, &b] { k::matmul(b.backend, dx, dy, weight); }, {dx}, {}, linear_flops(b)};
}

Operation linear_weight_grad(Bench& b) {
  const Tensor dy = b.random(wide(b));
  const Tensor x = b.random(narrow(b));
  const Tensor dw = b.random_floats({4 * width(b), width(b)});
  return {[=, &b] {
            k::matmul(b.backend, {dw, k::Write::kAdd}, dy, x, {.transpose_a = true});
          },
          {dw},
          {},
          linear_flops(b)};
}

Operation layer_norm(Bench& b) {
  const Tensor x = b.random(narrow(b));
  const Tensor weight = b.random({width(b)});
  const Tensor bias = b.random({width(b)});
  const Tensor y = b.zeros(narrow(b));
  const Tensor statistics = b.floats({b.rows, 2});
  return {[=, &b] { k::layer_norm(b.backend, y, statistics, x, weight, bias, 1e-5F); }, {y, statistics}, {x, weight}};
}

Operation layer_norm_backward(Bench& b) {
  const Operation forward = done(layer_norm(b));
  const Tensor dy = b.random(narrow(b));
  const Tensor dx = b.zeros(narrow(b));
  const Tensor dweight = b.floats({width(b)});
  const Tensor dbias = b.floats({width(b)});
  const auto enqueue = [=, &b] {
    k::layer_norm_backward(b.backend, dx, dweight, dbias, dy, forward.inputs[0], forward.outputs[1], forward.inputs[1]);
  };
  return {enqueue, {dx, dweight, dbias}, {dy, forward.inputs[0]}};
}

Operation rms_norm(Bench& b) {
  const Tensor x = b.random(narrow(b));
  const Tensor weight = b.random({width(b)});
  const Tensor y = b.zeros(narrow(b));
  const Tensor inverse_rms = b.floats({b.rows});
  return {[=, &b] { k::rms_norm(b.backend, y, inverse_rms, x, weight, 1e-5F); }, {y, inverse_rms}, {x, weight}};
}

Operation rms_norm_backward(Bench& b) {
  const Operation forward = done(rms_norm(b));
  const Tensor dy = b.random(narrow(b));
  const Tensor dx = b.zeros(narrow(b));
  const Tensor dweight = b.floats({width(b)});
  const auto enqueue = [=, &b] {
    k::rms_norm_backward(b.backend, dx, dweight, dy, forward.inputs[0], forward.outputs[1], forward.inputs[1]);
  };
  return {enqueue, {dx, dweight}, {dy, forward.inputs[0]}};
}

Operation swiglu(Bench& b) {
  const Tensor gate = b.random(wide(b));
  const Tensor up = b.random(wide(b));
  const Tensor y = b.zeros(wide(b));
  return {[=, &b] { k::swiglu(b.backend, y, gate, up); }, {y}, {gate, up}};
}

Operation swiglu_backward(Bench& b) {
  const std::vector<Tensor> in{b.random(wide(b)), b.random(wide(b)), b.random(wide(b))};
  const Tensor dgate = b.zeros(wide(b));
  const Tensor dup = b.zeros(wide(b));
  return {[=, &b] { k::swiglu_backward(b.backend, dgate, dup, in[0], in[1], in[2]); }, {dgate, dup}, in};
}

/// The rows as a batch of sequences, `widths` times as wide as the model.
Shape sequences(const Bench& b, int64_t widths) {
  const int64_t length = std::min<int64_t>(b.rows, 1024);
  return {b.rows / length, length, widths * width(b)};
}

Operation rope(Bench& b) {
  const std::vector<Tensor> in{b.random(sequences(b, 2)), b.random(sequences(b, 1)), b.random(sequences(b, 1))};
  const Tensor qkv = b.zeros(sequences(b, 4));
  const Tensor angles = b.random_floats({qkv.shape()[1], kHeadSize});
  return {[=, &b] { k::rope(b.backend, qkv, in[0], in[1], in[2], angles); }, {qkv}, in};
}

Operation rope_backward(Bench& b) {
  const std::vector<Tensor> out{b.zeros(sequences(b, 2)), b.zeros(sequences(b, 1)), b.zeros(sequences(b, 1))};
  const Tensor dqkv = b.random(sequences(b, 4));
  const Tensor angles = b.random_floats({dqkv.shape()[1], kHeadSize});
  return {[=, &b] { k::rope_backward(b.backend, out[0], out[1], out[2], dqkv, angles); }, out, {dqkv}};
}

/// `group_size` queries share each key and value.
Operation attention(Bench& b, k::DropoutMask mask, int64_t group_size = 1) {
  const Tensor qkv = b.random(sequences(b, group_size + 2));
  const Tensor y = b.zeros(sequences(b, group_size));
  const int64_t length = y.shape()[1];
  const Tensor log_sum_exp = b.floats({y.shape()[0], y.shape()[2] / kHeadSize, length});
  const double flops = 2 * static_cast<double>(y.numel() * length);  // Two products, each half masked.
  return {[=, &b] { k::attention(b.backend, y, log_sum_exp, qkv, mask); }, {y, log_sum_exp}, {qkv}, flops};
}

Operation attention_backward(Bench& b, k::DropoutMask mask, int64_t group_size = 1) {
  const Operation forward = done(attention(b, mask, group_size));
  const Tensor dy = b.random(forward.outputs[0].shape());
  const Tensor dqkv = b.zeros(forward.inputs[0].shape());
  const auto enqueue = [=, &b] {
    k::attention_backward(b.backend, dqkv, dy, forward.outputs[0], forward.outputs[1], forward.inputs[0], mask);
  };
  return {enqueue, {dqkv}, {}, 2.5 * forward.flops};
}

Operation embedding(Bench& b) {
  const Tensor table = b.random({vocabulary(b), width(b)});
  const Tensor ids = b.ids(b.rows, vocabulary(b));
  const Tensor y = b.zeros(narrow(b));
  return {[=, &b] { k::embedding(b.backend, y, table, ids); }, {y}, {y}};
}

Operation embedding_backward(Bench& b) {
  const Tensor dy = b.random(narrow(b));
  const Tensor ids = b.ids(b.rows, vocabulary(b));
  const Tensor dtable = b.floats({vocabulary(b), width(b)});
  return {[=, &b] { k::embedding_backward(b.backend, dtable, dy, ids); }, {dtable}, {dy}};
}

Operation cross_entropy(Bench& b) {
  const Tensor logits = b.random({b.rows, vocabulary(b)}, 3);
  const Tensor targets = b.ids(b.rows, vocabulary(b));
  const Tensor losses = b.floats({b.rows});
  const Tensor log_sum_exp = b.floats({b.rows});
  return {[=, &b] { k::cross_entropy(b.backend, losses, log_sum_exp, logits, targets); },
          {losses, log_sum_exp},
          {logits, targets}};
}

Operation cross_entropy_backward(Bench& b) {
  const Operation forward = done(cross_entropy(b));
  const Tensor dloss = b.random_floats({});
  const Tensor dlogits = b.zeros(forward.inputs[0].shape());
  const auto enqueue = [=, &b] {
    k::cross_entropy_backward(b.backend, dlogits, dloss, forward.inputs[0], forward.outputs[1], forward.inputs[1]);
  };
  return {enqueue, {dlogits}, forward.inputs};
}

Operation squared_error(Bench& b) {
  const Tensor x = b.random(wide(b));
  const Tensor target = b.random(wide(b));
  const Tensor losses = b.floats({b.rows});
  return {[=, &b] { k::squared_error(b.backend, losses, x, target); }, {losses}, {x, target}};
}

Operation squared_error_backward(Bench& b) {
  const std::vector<Tensor> inputs = squared_error(b).inputs;
  const Tensor dloss = b.random_floats({});
  const Tensor dx = b.zeros(wide(b));
  return {[=, &b] { k::squared_error_backward(b.backend, dx, dloss, inputs[0], inputs[1]); }, {dx}, inputs};
}

Operation exact_sums(Bench& b) {
  const Tensor x = b.random_floats(narrow(b));
  const Tensor exact = k::make_exact_total(b.backend);
  const Tensor rounded = b.floats({});
  const auto enqueue = [=, &b] {
    k::add_exactly(b.backend, exact, x);
    k::total(b.backend, rounded, x);
  };
  return {enqueue, {exact, rounded}, {x, x}};
}

Operation gradient_norm(Bench& b) {
  const Tensor grad = b.random_floats(wide(b));
  const Tensor squares = k::make_exact_total(b.backend);
  const Tensor norm = b.floats({});
  const Tensor factor = b.floats({});
  const auto enqueue = [=, &b] {
    k::add_to_norm(b.backend, squares, grad);
    k::clip_factor(b.backend, norm, factor, squares, 1);
  };
  return {enqueue, {norm, factor}, {grad}};
}

k::Update make_update(Bench& b) {
  const Tensor weight = b.random_floats(wide(b));
  const Tensor grad = b.random_floats(wide(b));
  return {weight, grad, b.random_floats({}), b.zeros(wide(b))};
}

Operation adamw(Bench& b) {
  const k::Update update = make_update(b);
  const Tensor mean = b.floats(wide(b));
  const Tensor variance = b.floats(wide(b));
  return {[=, &b] { k::adamw_step(b.backend, update, mean, variance, {.lr = 0.1}, 1); },
          {update.weight, mean, variance, update.copy},
          {update.weight, mean, variance, update.grad}};
}

Operation sgd(Bench& b) {
  const k::Update update = make_update(b);
  const Tensor velocity = b.random_floats(wide(b));
  return {[=, &b] { k::sgd_step(b.backend, update, velocity, {.lr = 0.1, .momentum = 0.9, .weight_decay = 0.1}); },
          {update.weight, velocity, update.copy},
          {update.weight, velocity, update.grad}};
}

template <Activation kActivation>
void activate(Backend& on, const Tensor& y, const Tensor& x) {
  k::activate(on, y, x, kActivation);
}

template <Activation kActivation>
void activate_backward(Backend& on, const Tensor& y, const Tensor& x) {
  k::activate_backward(on, y, x, x, kActivation);
}

}  // namespace

std::vector<Check> kernel_checks() {
  using Activation = Activation;
  return {{"fill", fill},
          {"fill_random", fill_random, true},
          map("scale", [](Backend& on, const Tensor& y, const Tensor& x) { k::scale(on, y, x, 0.3F); }),
          map("add", [](Backend& on, const Tensor& y,
                        const Tensor& x) { k::add(on, y, x, x.flatten().slice(0, x.shape()[1])); }),
          map("dropout", [](Backend& on, const Tensor& y, const Tensor& x) { k::dropout(on, y, x, kMask); }),
          map("gelu", activate<Activation::kGelu>),
          map("gelu backward", activate_backward<Activation::kGelu>),
          map("gelu tanh", activate<Activation::kGeluTanh>),
          map("gelu tanh backward", activate_backward<Activation::kGeluTanh>),
          map("relu", activate<Activation::kRelu>),
          map("relu backward", activate_backward<Activation::kRelu>),
          {"swiglu", swiglu},
          {"swiglu backward", swiglu_backward},
          {"sum_rows", sum_rows},
          {"linear", linear},
          {"linear with gelu", linear_gelu},
          {"linear with a residual", linear_residual},
          {"linear input gradient", linear_input_grad},
          {"linear weight gradient", linear_weight_grad},
          {"layer_norm", layer_norm},
          {"layer_norm backward", layer_norm_backward},
          {"rms_norm", rms_norm},
          {"rms_norm backward", rms_norm_backward},
          {"rope", rope},
          {"rope backward", rope_backward},
          {"attention", [](Bench& b) { return attention(b, {}); }},
          {"attention backward", [](Bench& b) { return attention_backward(b, {}); }},
          {"attention, dropout", [](Bench& b) { return attention(b, kMask); }},
          {"attention backward, dropout", [](Bench& b) { return attention_backward(b, kMask); }},
          {"attention, grouped", [](Bench& b) { return attention(b, {}, 2); }},
          {"attention backward, grouped", [](Bench& b) { return attention_backward(b, {}, 2); }},
          {"embedding", embedding},
          {"embedding backward", embedding_backward},
          {"cross_entropy", cross_entropy},
          {"cross_entropy backward", cross_entropy_backward},
          {"squared_error", squared_error},
          {"squared_error backward", squared_error_backward},
          {"exact sums", exact_sums, true},
          {"gradient norm", gradient_norm, true},
          {"adamw", adamw},
          {"sgd", sgd}};
}

}  // namespace fsdp::trainer::selftest
