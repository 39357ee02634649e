#include "fsdp/nn/delta_net.h"

#include <cmath>
#include <utility>

#include "kernels/causal_conv1d/calls.h"
#include "kernels/causal_conv1d/causal_conv1d.h"
#include "kernels/delta_rule/calls.h"
#include "kernels/delta_rule/delta_rule.h"
#include "nn/weighted.h"
#include "runtime/check.h"

namespace fsdp::nn {
namespace {

/// Returns the positions of the tokens of x within their documents, or an undefined variable if there are none.
Variable positions_in(const Documents& documents, const Variable& x) {
  if (!documents.defined()) return {};
  const Shape& tokens = documents.positions().shape();
  require(x.shape().dims() == 3 && tokens == Shape{x.shape()[0], x.shape()[1]},
          "Documents of {} tokens need an input of [1, {}, width], not {}", tokens[1], tokens[1], x.shape());
  return documents.positions();
}

/// Returns a part of a DeltaNetCache, which starts as zeros.
const Tensor& remembered(Variable& part, Context& context, const Documents& documents, const Shape& shape,
                         DType dtype) {
  require(!context.grad_enabled(), "a DeltaNetCache is for inference. Use it under NoGrad");
  require(!documents.defined(), "a DeltaNetCache continues each row as one document, so it cannot take Documents");
  if (!part.defined()) {
    Tensor zeros = Tensor::empty(context.device(), shape, dtype);
    kernels::zero(context.backend(), zeros);
    part = make_variable(context, std::move(zeros));
  }
  require(
      &part.context() == &context && part.shape() == shape && part.dtype() == dtype,
      "a DeltaNetCache that holds {} in {} cannot serve a call that needs {} in {}, or one in another context. Give "
      "each layer its own, and a new one for a new batch",
      part.shape(), part.dtype(), shape, dtype);
  return value_of(part);
}

}  // namespace

DeltaNetCache& DeltaNetCache::operator=(DeltaNetCache&& other) noexcept {
  history_ = std::exchange(other.history_, {});
  states_ = std::exchange(other.states_, {});
  return *this;
}

Variable causal_conv1d_silu(const Variable& x, const Variable& weight, const Documents& documents,
                            DeltaNetCache* cache) {
  Context& context = x.context();
  require(x.shape().dims() == 3 && weight.shape().columns() > 0,
          "causal_conv1d_silu needs an input of [batch, length, channels] and a weight of [channels, 1, size], not {} "
          "and {}",
          x.shape(), weight.shape());
  const Variable positions = positions_in(documents, x);
  const Weighted given = Weighted::cast("causal_conv1d_silu", x, weight, {});
  const Tensor &input = value_of(given.x), &taps = value_of(given.weight);
  kernels::Conv1dHistory history;
  if (cache != nullptr) {
    const Shape shape = x.shape().with(1, weight.shape().columns() - 1);
    history = {remembered(cache->history_, context, documents, shape, input.dtype()),
               Tensor::empty(context.device(), shape, input.dtype())};
  }
  Tensor y = context.empty(x.shape(), input.dtype());
  kernels::causal_conv1d(context.backend(), y, input, taps, value_of(positions), history);
  if (cache != nullptr) cache->history_ = make_variable(context, history.after);
  return record(std::move(y), {given.x, given.weight, positions},
                [input, taps, at = value_of(positions)](const Gradients& d) {
                  kernels::causal_conv1d_backward(d.backend, d.of(0), d.of(1), d.of_output, input, taps, at);
                });
}

Variable gated_delta_rule(const Variable& qkv, const Variable& log_decay, const Variable& beta, const KeyHeads& heads,
                          const Documents& documents, DeltaNetCache* cache) {
  Context& context = qkv.context();
  const Variable positions = positions_in(documents, qkv);
  const Variable packed = cast(qkv, context.autocast().value_or(qkv.dtype()));
  const Variable wide_decay = cast(log_decay, DType::kFloat32), wide_beta = cast(beta, DType::kFloat32);
  const kernels::DeltaTensors x{value_of(packed), value_of(wide_decay), value_of(wide_beta)};
  const kernels::DeltaSettings settings{heads.count, heads.size, value_of(positions)};
  const int64_t value_size = kernels::delta_value_size(x, settings), value_heads = beta.shape()[2];
  Tensor states;
  if (cache != nullptr) {
    const Shape shape{qkv.shape()[0], value_heads, heads.size, value_size};
    states = remembered(cache->states_, context, documents, shape, DType::kFloat32);
  }
  Tensor y = context.empty(qkv.shape().with(2, value_heads * value_size), packed.dtype());
  kernels::delta_rule(context.backend(), y, x, settings, states);
  return record(std::move(y), {packed, wide_decay, wide_beta, positions}, [x, settings](const Gradients& d) {
    const auto like = [&](const Tensor& input) { return d.context.empty(input.shape(), input.dtype()); };
    kernels::DeltaTensors dx{like(x.qkv), like(x.log_decay), like(x.beta)};
    kernels::delta_rule_backward(d.backend, dx, d.of_output, x, settings);
    d.give(0, std::move(dx.qkv));
    d.give(1, std::move(dx.log_decay));
    d.give(2, std::move(dx.beta));
  });
}

CausalConv1dSilu::CausalConv1dSilu(int64_t channels, int64_t size) {
  require(size >= 1 && size <= kernels::call::kMostConv1dTaps, "a causal convolution takes a size from 1 to {}, not {}",
          kernels::call::kMostConv1dTaps, size);
  weight = add_parameter("weight", {channels, 1, size}, Init::uniform(1 / std::sqrt(static_cast<float>(size))));
}

GatedDeltaNet::GatedDeltaNet(const GatedDeltaNetOptions& options) : options_(options) {
  require(options.key_heads > 0 && options.value_heads > 0 && options.value_heads % options.key_heads == 0,
          "GatedDeltaNet needs a positive number of key heads that divides that of its value heads, not {} and {}",
          options.key_heads, options.value_heads);
  require(options.key_head_size > 0 && options.key_head_size <= kernels::call::kMostDeltaKeySize &&
              options.value_head_size > 0,
          "GatedDeltaNet needs a key head size from 1 to {} and a positive value head size, not {} and {}",
          kernels::call::kMostDeltaKeySize, options.key_head_size, options.value_head_size);
  const auto projection = [&](const std::string& name, int64_t inputs, int64_t outputs) {
    return add_module<Linear>(name, inputs, outputs, LinearOptions{.bias = false, .init = options.init});
  };
  const int64_t values = options.value_heads * options.value_head_size;
  const int64_t channels = 2 * options.key_heads * options.key_head_size + values;
  in_proj_qkv = projection("in_proj_qkv", options.width, channels);
  in_proj_z = projection("in_proj_z", options.width, values);
  in_proj_b = projection("in_proj_b", options.width, options.value_heads);
  in_proj_a = projection("in_proj_a", options.width, options.value_heads);
  conv1d = add_module<CausalConv1dSilu>("conv1d", channels, options.convolution_size);
  // The heads begin with memories of about 3 to 900 tokens, spread evenly in their logarithm.
  dt_bias = add_parameter("dt_bias", {options.value_heads}, Init::constant(-4));
  a_log = add_parameter("A_log", {options.value_heads}, Init::uniform(std::log(16.0F)));
  norm = add_module<RmsNorm>("norm", options.value_head_size, options.norm_epsilon);
  out_proj = projection("out_proj", values, options.width);
}

Variable GatedDeltaNet::forward(const Variable& x, const Documents& documents, DeltaNetCache* cache) const {
  require(x.shape().dims() == 3, "GatedDeltaNet needs an input of [batch, length, width], not {}", x.shape());
  // Each operation has a statement of its own, so that all compilers give them one order.
  const Variable qkv = conv1d(in_proj_qkv(x), documents, cache);
  const Variable beta = sigmoid(cast(in_proj_b(x), DType::kFloat32));
  const Variable a = cast(in_proj_a(x), DType::kFloat32);
  const Variable time_step = softplus(a + dt_bias);
  const Variable log_decay = time_step * -exp(cast(a_log, DType::kFloat32));
  const Variable read =
      gated_delta_rule(qkv, log_decay, beta, {options_.key_heads, options_.key_head_size}, documents, cache);
  const Shape heads = beta.shape().append(options_.value_head_size);
  const Variable normalised = reshape(norm(reshape(read, heads)), read.shape());
  return out_proj(swiglu(in_proj_z(x), normalised));
}

}  // namespace fsdp::nn
