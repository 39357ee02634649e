#include "fsdp/nn/transformer.h"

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

RopeTable::RopeTable(int64_t head_size, double theta, std::optional<int64_t> rotated) : head_size_(head_size) {
  const int64_t count = rotated.value_or(head_size);
  require(count > 0 && count % 2 == 0 && count <= head_size,
          "RoPE cannot rotate {} elements of a head of size {}. They must be even in number, from 2 to the head size",
          count, head_size);
  require(theta > 0 && std::isfinite(theta), "RoPE needs a theta that is positive and finite, not {}", theta);
  for (int64_t element = 0; element < count; element += 2) {
    frequencies_.push_back(std::pow(theta, -static_cast<double>(element) / static_cast<double>(count)));
  }
}

RopeTable RopeTable::from_frequencies(int64_t head_size, std::vector<double> frequencies) {
  RopeTable table(head_size, 1, 2 * std::ssize(frequencies));
  table.frequencies_ = std::move(frequencies);
  return table;
}

RopeAngles RopeTable::angles(Context& context, int64_t length, int64_t offset) const {
  require(length >= 0 && offset >= 0, "RoPE needs a length and an offset of at least 0, not {} and {}", length, offset);
  const Shape shape{length, 2 * std::ssize(frequencies_)};
  const int64_t skipped = shape.with(0, offset).numel();
  while (std::ssize(known_) < skipped + shape.numel()) {
    const int64_t next = std::ssize(known_) / shape.columns();
    const auto position = static_cast<double>(next);
    for (const double frequency : frequencies_) known_.push_back(static_cast<float>(std::cos(position * frequency)));
    for (const double frequency : frequencies_) known_.push_back(static_cast<float>(std::sin(position * frequency)));
  }
  return {Variable(context, std::span<const float>(known_).subspan(skipped, shape.numel()), shape), head_size_};
}

RopeAngles RopeTable::angles(const Variable& positions, int64_t limit) const {
  Context& context = positions.context();
  const Shape& shape = positions.shape();
  require(positions.dtype() == DType::kInt32 && (shape.dims() == 1 || shape.dims() == 2),
          "RoPE takes positions as int32, [batch, length] or [length], not as {}, {}", positions.dtype(), shape);
  const Variable all = angles(context, limit).values_;
  Tensor chosen = Tensor::empty(context.device(), shape.append(all.shape().columns()), DType::kFloat32);
  kernels::embedding(context.backend(), chosen, value_of(all), value_of(positions));
  return {make_variable(context, std::move(chosen)), head_size_};
}

Variable rope(const Variable& x, const RopeAngles& angles) {
  const Tensor& table = value_of(angles.values_);
  require(table.shape() == Shape{x.shape()[1], angles.head_size_},
          "partial RoPE, and positions for each sequence, are not supported yet");
  Tensor y = x.context().empty(x.shape(), x.dtype());
  const Tensor none = Tensor::empty(x.context().device(), x.shape().with(2, 0), x.dtype());
  kernels::rope(x.context().backend(), y, value_of(x), none, none, table);
  return record(std::move(y), {x, angles.values_}, [table, none](const Gradients& d) {
    Tensor dx = d.context.empty(d.of_output.shape(), d.of_output.dtype());
    kernels::rope_backward(d.backend, dx, none, none, d.of_output, table);
    d.give(0, std::move(dx));
  });
}

Variable attention(const Variable& q, const Variable& k, const Variable& v, const AttentionOptions& options) {
  Context& context = q.context();
  if (const std::optional<DType> dtype = context.autocast()) {
    const Autocast off(context, std::nullopt);
    const std::array narrow{cast(q, *dtype), cast(k, *dtype), cast(v, *dtype)};
    return attention(narrow[0], narrow[1], narrow[2], options);
  }
  require(options.causal && !options.scale && !options.window && !options.documents.defined() && !options.cache,
          "attention supports no options but heads and dropout yet");
  const Shape& shape = q.shape();
  const int64_t heads = options.heads;
  require(shape.dims() == 3 && heads > 0 && shape[2] % heads == 0,
          "attention with {} heads needs queries of [batch, length, heads * head size], not {}", heads, shape);
  const auto mask =
      options.dropout == 0 ? kernels::DropoutMask() : context.next_mask(options.dropout, heads * shape[1]);
  const Tensor qkv = context.empty(shape.with(2, shape[2] + 2 * k.shape().columns()), q.dtype());
  const Tensor y = context.empty(shape, q.dtype());
  const Tensor log_sum_exp = context.empty({shape[0], heads, shape[1]}, DType::kFloat32);
  kernels::pack_columns(context.backend(), qkv, 0, value_of(q), 1);
  kernels::pack_columns(context.backend(), qkv, shape[2], value_of(k), 1);
  kernels::pack_columns(context.backend(), qkv, shape[2] + k.shape().columns(), value_of(v), 1);
  kernels::attention(context.backend(), y, log_sum_exp, qkv, mask);

  auto backward = [qkv, y, log_sum_exp, mask, keys = k.shape()](const Gradients& d) {
    const Tensor dqkv = d.context.empty(qkv.shape(), qkv.dtype());
    kernels::attention_backward(d.backend, dqkv, d.of_output, y, log_sum_exp, qkv, mask);
    Tensor dq = d.context.empty(y.shape(), y.dtype());
    Tensor dk = d.context.empty(keys, y.dtype());
    Tensor dv = d.context.empty(keys, y.dtype());
    std::vector<float> unturned(2 * keys[1]);
    for (size_t i = 0; i < unturned.size(); i += 2) unturned[i] = 1;
    kernels::rope_backward(d.backend, dq, dk, dv, dqkv, to_device(d.context.device(), unturned, {keys[1], 2}));
    d.give(0, std::move(dq));
    d.give(1, std::move(dk));
    d.give(2, std::move(dv));
  };
  return record(y, {q, k, v}, std::move(backward));
}

KvCache::KvCache(int64_t capacity) : capacity_(capacity) {
  require(capacity >= 0, "a KvCache needs a capacity of at least 0, not {}", capacity);
}

KvCache& KvCache::operator=(KvCache&& other) noexcept {
  keys_ = std::exchange(other.keys_, {});
  values_ = std::exchange(other.values_, {});
  capacity_ = std::exchange(other.capacity_, 0);
  length_ = std::exchange(other.length_, 0);
  return *this;
}

void KvCache::truncate(int64_t length) {
  require(length >= 0 && length <= length_, "a KvCache of {} tokens cannot be truncated to {}", length_, length);
  length_ = length;
}

}  // namespace fsdp::nn
