#include "kernels/attention/attention.h"

#include <cmath>
#include <numeric>

#include "kernels/attention/calls.h"
#include "kernels/operands.h"
#include "runtime/check.h"

namespace fsdp::kernels {
namespace {

using call::Role;

/// A Qkv, with the names that errors give its tensors. In the packed form, all three are the one tensor.
struct NamedQkv {
  NamedQkv(const Qkv& qkv, bool gradient)
      : packed(qkv.packed.defined()),
        q(named(qkv, gradient ? "dq" : "q", qkv.q, gradient)),
        k(named(qkv, gradient ? "dk" : "k", qkv.k, gradient)),
        v(named(qkv, gradient ? "dv" : "v", qkv.v, gradient)) {}

  static Operands::Named named(const Qkv& qkv, std::string_view name, const Tensor& part, bool gradient) {
    if (qkv.packed.defined()) return {gradient ? "dqkv" : "qkv", qkv.packed};
    return {name, part};
  }

  call::Parts<call::Out> resolve(const Operands& use, DType dtype, const call::AttentionShape& shape) const {
    const call::Out first = use.out(q, dtype);
    if (!packed) return {first, use.out(k, dtype), use.out(v, dtype)};
    if (first.data == nullptr) return {first, first, first};
    const auto after = [dtype](call::Out part, int64_t elements) -> call::Out {
      return {static_cast<std::byte*>(part.data) + elements * size_of(dtype), dtype};
    };
    const call::Out second = after(first, shape.width(Role::kQuery));
    return {first, second, after(second, shape.width(Role::kKey))};
  }

  bool packed;
  Operands::Named q, k, v;
};

call::AttentionShape attention_sizes(const Operands& use, const Tensor& y, const Tensor& log_sum_exp,
                                     const NamedQkv& qkv) {
  const Shape& out = y.shape();
  const int64_t heads = log_sum_exp.shape().dims() == 3 ? log_sum_exp.shape()[1] : 0;
  use.check_fit(
      out.dims() == 3 && heads > 0 && log_sum_exp.shape() == Shape{out[0], heads, out[1]} && out[2] % heads == 0,
      {"log_sum_exp", log_sum_exp}, {"y", y}, "they must be [B, H, T] and [B, T, H * D], with H > 0");
  const int64_t size = out[2] / heads;
  const Shape& given = qkv.k.tensor.shape();
  const int64_t key_width = qkv.packed ? (given.columns() - out[2]) / 2 : given.columns();
  const int64_t groups = size > 0 ? key_width / size : heads;
  const bool divides = groups > 0 && heads % groups == 0;
  if (qkv.packed) {
    use.check_fit(divides && given == out.with(2, (heads + 2 * groups) * size), qkv.q, {"y", y},
                  "they must be [B, T, (H + 2 * G) * D] and [B, T, H * D], where G divides H");
  } else {
    use.check_same_shape(qkv.q, {"y", y});
    use.check_fit(divides && given.dims() == 3 && given[0] == out[0] && key_width == groups * size, qkv.k, qkv.q,
                  "they must be [B, S, G * D] and [B, T, H * D], where G divides the number of heads, H");
    use.check_same_shape(qkv.v, qkv.k);
  }
  return {.batch = out[0],
          .queries = out[1],
          .keys = given[1],
          .heads = heads,
          .head_size = size,
          .group_size = heads / groups,
          .key_rows = given[1],
          .packed = qkv.packed};
}

void apply_attention_settings(call::AttentionShape& shape, const AttentionSettings& settings) {
  shape.keys = settings.keys.value_or(shape.key_rows);
  require(shape.keys >= 0 && shape.keys <= shape.key_rows && !(shape.packed && settings.keys),
          "attention cannot read {} keys from {} rows, nor any part of a packed qkv", shape.keys, shape.key_rows);
  require(shape.keys > 0 || shape.queries == 0, "attention has {} queries, but no keys", shape.queries);
  require(
      shape.queries <= shape.keys || !(settings.causal || settings.window || settings.documents.defined()),
      "attention has {} queries for {} keys. More queries than keys need causal = false, no window and no documents",
      shape.queries, shape.keys);
  int64_t window = settings.window.value_or(shape.keys);
  require(!settings.window || window > 0, "attention needs a window of at least 1, not {}. Leave it unset for none",
          window);
  if (const std::vector<int64_t>& lengths = settings.document_lengths; !lengths.empty()) {
    const int64_t tokens = std::reduce(lengths.begin(), lengths.end());
    require(settings.documents.defined() && shape.batch == 1 && tokens == shape.keys && std::ranges::min(lengths) > 0,
            "attention has documents of {} tokens in all, which need one row of as many keys, not {} of {}", tokens,
            shape.batch, shape.keys);
    window = std::min(window, std::ranges::max(lengths));
  }
  shape.causal = settings.causal;
  shape.window = window < shape.keys ? window : 0;
}

call::AttentionInputs attention_inputs(const Operands& use, const Tensor& y, const Tensor& log_sum_exp,
                                       const NamedQkv& qkv, const AttentionSettings& settings) {
  call::AttentionShape shape = attention_sizes(use, y, log_sum_exp, qkv);
  apply_attention_settings(shape, settings);
  use.check_mask(settings.dropout);
  const float scale = settings.scale.value_or(1 / std::sqrt(static_cast<float>(shape.head_size)));
  require(!settings.scale || (scale > 0 && std::isfinite(scale)),
          "attention needs a scale that is positive and finite, not {}", scale);

  const int32_t* documents = nullptr;
  if (settings.documents.defined()) {
    const Shape wanted{shape.batch, shape.keys};
    require(settings.documents.shape() == wanted, "attention needs documents of [batch, keys], which is {}, not {}",
            wanted, settings.documents.shape());
    documents = use.array<int32_t>({"documents", settings.documents}, wanted.numel());
  }
  const DType dtype = qkv.q.tensor.dtype();
  const auto [q, k, v] = qkv.resolve(use, dtype, shape);
  call::AttentionInputs in{
      {{q.data, dtype}, {k.data, dtype}, {v.data, dtype}}, documents, shape, scale, settings.dropout};
  if (shape.queries == shape.keys) in.document_lengths = settings.document_lengths;
  return in;
}

}  // namespace

double call::AttentionShape::matmul_flops() const {
  // The first `count` positions see this many keys at or before themselves.
  const auto behind = [&](int64_t count) {
    const auto growing = static_cast<double>(window == 0 ? count : std::min(count, window));
    return growing * (growing + 1) / 2 + (static_cast<double>(count) - growing) * growing;
  };
  double scores = static_cast<double>(queries) * static_cast<double>(keys);
  if (causal || window > 0) {
    const double ahead = causal ? 0 : behind(queries) - static_cast<double>(queries);
    scores = behind(keys) - behind(keys - queries) + ahead;
  }
  return 2 * static_cast<double>(batch * heads * head_size) * scores;
}

double call::AttentionInputs::matmul_flops() const {
  if (document_lengths.empty()) return shape.matmul_flops();
  double flops = 0;
  for (const int64_t tokens : document_lengths) flops += shape.of_document(tokens).matmul_flops();
  return flops;
}

void attention(Executor on, const Tensor& y, const Tensor& log_sum_exp, const Qkv& qkv,
               const AttentionSettings& settings) {
  const Operands use("attention", on);
  const call::AttentionInputs in = attention_inputs(use, y, log_sum_exp, {qkv, false}, settings);
  const call::Attention arguments{.y = use.out({"y", y}, in.qkv.q.dtype),
                                  .log_sum_exp = use.array<float>({"log_sum_exp", log_sum_exp}, log_sum_exp.numel()),
                                  .in = in};
  if (y.numel() == 0) return use.clear({arguments.log_sum_exp}, log_sum_exp.numel());
  use.launch(arguments);
}

void attention_backward(Executor on, const Qkv& dqkv, const Tensor& dy, const Tensor& y, const Tensor& log_sum_exp,
                        const Qkv& qkv, const AttentionSettings& settings) {
  const Operands use("attention_backward", on);
  require(!settings.keys, "attention_backward cannot read a KV cache");
  const NamedQkv inputs(qkv, false), gradients(dqkv, true);
  const call::AttentionInputs in = attention_inputs(use, y, log_sum_exp, inputs, settings);
  use.check_fit(gradients.packed == inputs.packed, gradients.q, inputs.q, "both must be packed, or neither");
  use.check_same_shape(gradients.q, inputs.q);
  use.check_same_shape(gradients.k, inputs.k);
  use.check_same_shape(gradients.v, inputs.v);
  use.check_same_shape({"dy", dy}, {"y", y});
  const DType dtype = in.qkv.q.dtype;
  const call::AttentionBackward arguments{
      .dqkv = gradients.resolve(use, dtype, in.shape),
      .dy = use.in({"dy", dy}, dtype),
      .y = use.in({"y", y}, dtype),
      .log_sum_exp = use.array<float>({"log_sum_exp", log_sum_exp}, log_sum_exp.numel()),
      .in = in};
  if (y.numel() > 0) return use.launch(arguments);
  // There may be keys, though no query sees them.
  use.clear(arguments.dqkv.k, gradients.k.tensor.numel());
  use.clear(arguments.dqkv.v, gradients.v.tensor.numel());
}

}  // namespace fsdp::kernels
