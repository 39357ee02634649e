#include "nn/transformer.h"

#include <array>
#include <cmath>
#include <span>

#include "fsdp/nn/functional.h"
#include "nn/autograd.h"
#include "runtime/check.h"

namespace fsdp::nn {

Variable rms_norm(const Variable& x, const Variable& weight, float epsilon) {
  Context& context = x.context();
  if (context.autocast()) {
    const Autocast off(context, std::nullopt);
    const std::array wide{cast(x, DType::kFloat32), cast(weight, DType::kFloat32)};
    return rms_norm(wide[0], wide[1], epsilon);
  }
  Tensor y = context.empty(x.shape(), x.dtype());
  const Tensor inverse_rms = context.empty({x.shape().rows()}, DType::kFloat32);
  kernels::rms_norm(context.backend(), y, inverse_rms, value_of(x), value_of(weight), epsilon);
  return record(std::move(y), {x, weight},
                [input = value_of(x), w = value_of(weight), inverse_rms](const Gradients& d) {
                  kernels::rms_norm_backward(d.backend, d.of(0), d.of(1), d.of_output, input, inverse_rms, w);
                });
}

Variable swiglu(const Variable& gate, const Variable& up) {
  if (gate.dtype() != up.dtype()) {
    const std::array wide{cast(gate, DType::kFloat32), cast(up, DType::kFloat32)};
    return swiglu(wide[0], wide[1]);
  }
  Tensor y = gate.context().empty(gate.shape(), gate.dtype());
  kernels::swiglu(gate.context().backend(), y, value_of(gate), value_of(up));
  return record(std::move(y), {gate, up}, [g = value_of(gate), u = value_of(up)](const Gradients& d) {
    Tensor dgate = d.context.empty(g.shape(), g.dtype());
    Tensor dup = d.context.empty(u.shape(), u.dtype());
    kernels::swiglu_backward(d.backend, dgate, dup, d.of_output, g, u);
    d.give(0, std::move(dgate));
    d.give(1, std::move(dup));
  });
}

Variable rotary_attention(const Variable& q, const Variable& k, const Variable& v, const Tensor& angles,
                          float dropout) {
  Context& context = q.context();
  if (const std::optional<DType> dtype = context.autocast()) {
    const Autocast off(context, std::nullopt);
    const std::array narrow{cast(q, *dtype), cast(k, *dtype), cast(v, *dtype)};
    return rotary_attention(narrow[0], narrow[1], narrow[2], angles, dropout);
  }
  const Shape& shape = q.shape();
  const int64_t head_size = angles.shape().columns();
  require(shape.dims() == 3 && head_size > 0 && shape[2] % head_size == 0,
          "attention with heads of size {} needs queries of [batch, length, heads * head size], not {}", head_size,
          shape);
  const int64_t heads = shape[2] / head_size;
  const auto mask = dropout == 0 ? kernels::DropoutMask() : context.next_mask(dropout, heads * shape[1]);
  const Tensor qkv = context.empty(shape.with(2, shape[2] + 2 * k.shape().columns()), q.dtype());
  const Tensor y = context.empty(shape, q.dtype());
  const Tensor log_sum_exp = context.empty({shape[0], heads, shape[1]}, DType::kFloat32);
  kernels::rope(context.backend(), qkv, value_of(q), value_of(k), value_of(v), angles);
  kernels::attention(context.backend(), y, log_sum_exp, qkv, mask);

  auto backward = [qkv, y, log_sum_exp, mask, angles, keys = k.shape()](const Gradients& d) {
    const Tensor dqkv = d.context.empty(qkv.shape(), qkv.dtype());
    kernels::attention_backward(d.backend, dqkv, d.of_output, y, log_sum_exp, qkv, mask);
    Tensor dq = d.context.empty(y.shape(), y.dtype());
    Tensor dk = d.context.empty(keys, y.dtype());
    Tensor dv = d.context.empty(keys, y.dtype());
    kernels::rope_backward(d.backend, dq, dk, dv, dqkv, angles);
    d.give(0, std::move(dq));
    d.give(1, std::move(dk));
    d.give(2, std::move(dv));
  };
  return record(y, {q, k, v}, std::move(backward));
}

Tensor RotaryAngles::first(Device& device, int64_t length) const {
  const Shape shape{length, 2 * std::ssize(frequencies_)};
  while (std::ssize(known_) < shape.numel()) {
    const int64_t next = std::ssize(known_) / shape.columns();
    const auto position = static_cast<double>(next);
    for (const double frequency : frequencies_) known_.push_back(static_cast<float>(std::cos(position * frequency)));
    for (const double frequency : frequencies_) known_.push_back(static_cast<float>(std::sin(position * frequency)));
  }
  return to_device(device, std::span(known_).first(shape.numel()), shape);
}

}  // namespace fsdp::nn
