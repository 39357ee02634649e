// The functions of fsdp/nn/math.h that combine or choose elements along a dimension.
#include <algorithm>
#include <array>
#include <limits>

#include "fsdp/nn/math.h"
#include "kernels/axis/axis.h"
#include "kernels/map/map.h"
#include "nn/broadcast.h"
#include "runtime/check.h"

namespace fsdp::nn {
namespace {

Variable as_floating(const Variable& x) { return is_compute_type(x.dtype()) ? x : cast(x, DType::kFloat32); }

Variable drop_unless(bool keepdim, const Variable& y, int dim) { return keepdim ? y : squeeze(y, dim); }

/// What a mean of `count` elements divides by.
float mean_divisor(int64_t count) { return static_cast<float>(std::max<int64_t>(count, 1)); }

Variable exact_sum_in_fp32(const Variable& x) {
  const Variable terms = cast(x, DType::kFloat32);
  Tensor total = x.context().empty({}, DType::kFloat32);
  kernels::total(x.context().backend(), total, value_of(terms));
  return record(std::move(total), {terms}, [shape = x.shape()](const Gradients& d) {
    Tensor spread = d.context.empty(shape, DType::kFloat32);
    kernels::map(d.backend, spread, kernels::Function::kIdentity, d.of_output);
    d.give(0, std::move(spread));
  });
}

/// Sums down to `shape`, which broadcasts to x's.
Variable divided_sum(const Variable& x, const Shape& shape, float divisor) {
  const Variable terms = as_floating(x);
  Tensor y = x.context().empty(shape, precise_dtype(x.context(), x.dtype()));
  sum_into(x.context(), y, value_of(terms), divisor);
  return record(std::move(y), {terms}, [divisor](const Gradients& d) {
    kernels::map(d.backend, d.of(0), kernels::Function::kDivide, d.of_output, divisor);
  });
}

/// With y for the result and s for a sum over a row, dx is dy - exp(y) * s(dy) for the logarithm, and otherwise
/// y * (dy - s(dy * y)).
void softmax_backward(const Gradients& d, const Tensor& y, bool logarithm) {
  using enum kernels::Function;
  const Tensor& dy = d.of_output;
  const Tensor terms = d.context.empty(y.shape(), DType::kFloat32);
  const Tensor sums = d.context.empty(y.shape().with(-1, 1), DType::kFloat32);
  if (logarithm) {
    kernels::sum_along(d.backend, sums, dy, -1);
    kernels::map_backward(d.backend, terms, kExp, kernels::Side::kA, sums, y);
    return kernels::map(d.backend, d.of(0), kSubtract, dy, terms);
  }
  kernels::map(d.backend, terms, kMultiply, dy, y);
  kernels::sum_along(d.backend, sums, terms, -1);
  kernels::map(d.backend, terms, kSubtract, dy, sums);
  kernels::map(d.backend, d.of(0), kMultiply, terms, y);
}

Variable softmax_of_rows(const Variable& x, bool logarithm) {
  Context& context = x.context();
  const DType dtype = precise_dtype(context, x.dtype());
  const Tensor log_p = context.empty(x.shape(), DType::kFloat32);
  const Tensor y = dtype == DType::kFloat32 ? log_p : context.empty(x.shape(), dtype);
  const bool widen = x.dtype() != DType::kFloat32;
  if (widen) kernels::map(context.backend(), log_p, kernels::Function::kIdentity, value_of(x));
  kernels::log_softmax(context.backend(), log_p, widen ? log_p : value_of(x), 1);
  if (!logarithm) {
    kernels::map(context.backend(), y, kernels::Function::kExp, log_p);
  } else if (dtype != DType::kFloat32) {
    kernels::copy(context.backend(), y, log_p);
  }
  return record(y, {x}, [y, logarithm](const Gradients& d) { softmax_backward(d, y, logarithm); });
}

Variable softmax_along(std::string_view name, const Variable& x, int dim, bool logarithm) {
  dim = resolve_dim(name, x, dim);
  return transpose(softmax_of_rows(transpose(x, dim, -1), logarithm), dim, -1);
}

/// `distinct` promises that no line of the index names an element twice.
Variable pick(const Variable& x, int dim, const Variable& index, bool distinct) {
  Context& context = common_context(std::array{std::cref(x), std::cref(index)});
  Tensor y = context.empty(index.shape(), x.dtype());
  kernels::gather_elements(context.backend(), y, value_of(x), value_of(index), dim);
  return record(std::move(y), {x}, [positions = value_of(index), dim, distinct](const Gradients& d) {
    const kernels::Output to = d.of(0);
    // Many terms that meet in one element are summed in fp32.
    const bool direct = distinct || to.tensor.dtype() == DType::kFloat32;
    const Tensor sums = direct ? to.tensor : d.context.empty(to.tensor.shape(), DType::kFloat32);
    if (!direct || to.write == kernels::Write::kOverwrite) kernels::zero(d.backend, sums);
    kernels::scatter_add(d.backend, sums, d.of_output, positions, dim);
    if (!direct) kernels::copy(d.backend, to, sums);
  });
}

Selected select_best(std::string_view name, const Variable& x, int64_t k, int dim, bool largest, bool keepdim = true) {
  dim = resolve_dim(name, x, dim);
  require(is_compute_type(x.dtype()), "{} takes fp32, bf16 or fp16, not {}. Cast the input", name, x.dtype());
  require(k >= 0 && k <= x.shape()[dim], "{} cannot take {} element(s) from dimension {} of shape {}", name, k, dim,
          x.shape());
  const Variable indices = make_variable(x.context(), x.context().empty(x.shape().with(dim, k), DType::kInt32));
  kernels::top_k(x.context().backend(), value_of(indices), value_of(x), dim, largest);
  return {drop_unless(keepdim, pick(x, dim, indices, true), dim), drop_unless(keepdim, indices, dim)};
}

}  // namespace

Variable sum(const Variable& x) { return cast(exact_sum_in_fp32(x), precise_dtype(x.context(), x.dtype())); }

Variable mean(const Variable& x) {
  return cast(exact_sum_in_fp32(x) / mean_divisor(x.shape().numel()), precise_dtype(x.context(), x.dtype()));
}

Variable sum(const Variable& x, int dim, bool keepdim) {
  dim = resolve_dim("sum", x, dim);
  return drop_unless(keepdim, divided_sum(x, x.shape().with(dim, 1), 1), dim);
}

Variable mean(const Variable& x, int dim, bool keepdim) {
  dim = resolve_dim("mean", x, dim);
  return drop_unless(keepdim, divided_sum(x, x.shape().with(dim, 1), mean_divisor(x.shape()[dim])), dim);
}

Variable sum_to_size(const Variable& x, const Shape& shape) {
  require(broadcasts_to(shape, x.shape()), "sum_to_size cannot sum shape {} down to {}, which does not broadcast to it",
          x.shape(), shape);
  return divided_sum(x, shape, 1);
}

Variable logsumexp(const Variable& x, int dim, bool keepdim) {
  dim = resolve_dim("logsumexp", x, dim);
  const Variable wide = cast(x, DType::kFloat32);
  Variable shift = zeros(x.context(), x.shape().with(dim, 1));
  if (x.shape()[dim] > 0) {
    const Variable peak = max(detach(wide), dim, true).values;
    shift = where(abs(peak) < std::numeric_limits<double>::infinity(), peak, shift);
  }
  const Variable y = log(sum(exp(wide - shift), dim, true)) + shift;
  return drop_unless(keepdim, cast(y, precise_dtype(x.context(), x.dtype())), dim);
}

Variable softmax(const Variable& x, int dim) { return softmax_along("softmax", x, dim, false); }

Variable log_softmax(const Variable& x, int dim) { return softmax_along("log_softmax", x, dim, true); }

Selected topk(const Variable& x, int64_t k, int dim, bool largest) { return select_best("topk", x, k, dim, largest); }

Selected max(const Variable& x, int dim, bool keepdim) { return select_best("max", x, 1, dim, true, keepdim); }

Selected min(const Variable& x, int dim, bool keepdim) { return select_best("min", x, 1, dim, false, keepdim); }

Variable gather(const Variable& x, int dim, const Variable& index) {
  dim = resolve_dim("gather", x, dim);
  require(index.dtype() == DType::kInt32, "gather needs an index of int32, not {}", index.dtype());
  require(
      index.shape().dims() == x.shape().dims() && index.shape().with(dim, 0) == x.shape().with(dim, 0),
      "gather cannot apply an index of shape {} to shape {}. They may differ in dimension {} alone, so unsqueeze or "
      "expand the index",
      index.shape(), x.shape(), dim);
  return pick(x, dim, index, index.shape()[dim] == 1);
}

}  // namespace fsdp::nn
