#include "kernels/matmul/matmul.h"

#include "fsdp/nn/functional.h"
#include "nn/broadcast.h"
#include "nn/weighted.h"
#include "runtime/check.h"

namespace fsdp::nn {
namespace {

/// The dimensions before a tensor's matrices.
Shape batch_of(const Variable& x) { return Shape(x.shape().extents().first(x.shape().dims() - 2)); }

/// The operands have the same dtype, and the same dimensions before their matrices.
Variable multiply_pairs(const Variable& a, const Variable& b) {
  Tensor y = a.context().empty(a.shape().with(-1, b.shape()[-1]), a.dtype());
  kernels::batched_matmul(a.context().backend(), y, value_of(a), value_of(b));
  // Each operand is kept only for the other's gradient.
  auto backward = [left = b.requires_grad() ? value_of(a) : Tensor(),
                   right = a.requires_grad() ? value_of(b) : Tensor()](const Gradients& d) {
    if (d.wanted(0)) kernels::batched_matmul(d.backend, d.of(0), d.of_output, right, {.b = true});
    if (d.wanted(1)) kernels::batched_matmul(d.backend, d.of(1), left, d.of_output, {.a = true});
  };
  return record(std::move(y), {a, b}, std::move(backward));
}

}  // namespace

Variable matmul(const Variable& a, const Variable& b) {
  const int a_dims = a.shape().dims();
  const int b_dims = b.shape().dims();
  require(a_dims >= 1 && b_dims >= 1 && a.shape()[-1] == b.shape()[b_dims == 1 ? 0 : -2],
          "matmul cannot multiply shapes {} and {}. The first needs as many columns as the second has rows", a.shape(),
          b.shape());
  const std::optional<DType> autocast = a.context().autocast();
  const bool is_linear = b_dims <= 2 && narrow_dtype(a, b);
  require(is_compute_type(a.dtype()) && is_compute_type(b.dtype()) && (autocast || is_linear || a.dtype() == b.dtype()),
          "matmul cannot multiply {} by {}. Cast them to one floating dtype", a.dtype(), b.dtype());

  // With a single matrix on either side, the whole batch is one product.
  if (b_dims == 1) return squeeze(matmul(a, unsqueeze(b, 1)), -1);
  if (b_dims == 2) return linear(a, b, {}, WeightLayout::kInOut);
  if (a_dims == 1) return squeeze(matmul(unsqueeze(a, 0), b), -2);
  if (a_dims == 2) return transpose(linear(transpose(b, -1, -2), a), -1, -2);

  const std::optional<Shape> batch = broadcast(batch_of(a), batch_of(b));
  require(batch.has_value(), "matmul cannot broadcast the leading dimensions of shapes {} and {}", a.shape(),
          b.shape());
  const auto prepare = [&](const Variable& x) {
    return expand(cast(x, autocast.value_or(x.dtype())), batch->append(x.shape()[-2]).append(x.shape()[-1]));
  };
  const Variable left = prepare(a);
  return multiply_pairs(left, prepare(b));
}

}  // namespace fsdp::nn
