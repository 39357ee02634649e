// Differentiable arithmetic on variables, spelt as in PyTorch:
//
//     const nn::Variable scale = nn::rsqrt(nn::mean(x * x, -1, /*keepdim=*/true) + 1e-6);
//     return x * scale * weight;
//
// Shapes broadcast as in NumPy, a negative dimension counts from the end, and any extent may be zero.
//
// Arithmetic is done in fp32, and rounded once to the result's dtype. That is the dtype of the floating operands if
// they share one, and otherwise fp32; numbers, bool masks and int32 indices do not count. Under Autocast, sums, means,
// softmax, powers, exponentials and logarithms give fp32. An element-wise result does not depend on where the element
// lies in its tensor, so a formula gives the same bits on a shard as on the whole.
#pragma once

#include <concepts>
#include <vector>

#include "fsdp/nn/variable.h"

namespace fsdp::nn {

/// An argument that may be a variable, a parameter, a buffer or a number. Each call needs one that is not a number.
struct Operand {
  template <std::convertible_to<const Variable&> V>
  Operand(const V& value) : variable(value), is_number(false) {}  // NOLINT(google-explicit-constructor)
  Operand(double value) : number(value), is_number(true) {}       // NOLINT(google-explicit-constructor)

  Variable variable;
  double number = 0;
  bool is_number;
};

// Constants.

Variable full(Context& context, const Shape& shape, double value, DType dtype = DType::kFloat32);
inline Variable zeros(Context& context, const Shape& shape, DType dtype = DType::kFloat32) {
  return full(context, shape, 0, dtype);
}
inline Variable full_like(const Variable& x, double value) { return full(x.context(), x.shape(), value, x.dtype()); }
inline Variable zeros_like(const Variable& x) { return full_like(x, 0); }
inline Variable ones_like(const Variable& x) { return full_like(x, 1); }
/// The int32 numbers from 0 to `count` - 1.
Variable arange(Context& context, int32_t count);

/// Shares x's elements, and passes no gradient back.
Variable detach(const Variable& x);
/// A copy, which keeps its values when Variable::assign changes x.
Variable clone(const Variable& x);
/// Converts between fp32, bf16, fp16, int32 and bool. A conversion to int32 rounds towards zero and saturates.
Variable cast(const Variable& x, DType dtype);

// Element-wise arithmetic. There is no +=, since it would not write in place as PyTorch's does: see Variable::assign.

Variable operator+(const Operand& a, const Operand& b);
Variable operator-(const Operand& a, const Operand& b);
Variable operator*(const Operand& a, const Operand& b);
Variable operator/(const Operand& a, const Operand& b);
Variable operator-(const Variable& x);
Variable pow(const Operand& base, const Operand& exponent);
/// NaN wins, and equal operands get half of the gradient each.
Variable maximum(const Operand& a, const Operand& b);
Variable minimum(const Operand& a, const Operand& b);
/// Where x equals a bound, x gets the gradient. An int32 x between whole numbers stays int32.
Variable clamp(const Variable& x, const Operand& low, const Operand& high);
Variable clamp_min(const Variable& x, const Operand& low);
Variable clamp_max(const Variable& x, const Operand& high);

Variable abs(const Variable& x);
Variable square(const Variable& x);
Variable sqrt(const Variable& x);
Variable rsqrt(const Variable& x);
Variable exp(const Variable& x);
Variable expm1(const Variable& x);
Variable log(const Variable& x);
Variable log1p(const Variable& x);
Variable sin(const Variable& x);
Variable cos(const Variable& x);
Variable tanh(const Variable& x);
Variable sigmoid(const Variable& x);
Variable log_sigmoid(const Variable& x);
Variable silu(const Variable& x);
Variable softplus(const Variable& x);
/// The gradient of these three is zero. Halves round to even.
Variable sign(const Variable& x);
Variable floor(const Variable& x);
Variable round(const Variable& x);

// Masks, whose dtype is bool. In arithmetic they count as 0 and 1.

Variable operator<(const Operand& a, const Operand& b);
Variable operator<=(const Operand& a, const Operand& b);
inline Variable operator>(const Operand& a, const Operand& b) { return b < a; }
inline Variable operator>=(const Operand& a, const Operand& b) { return b <= a; }
Variable eq(const Operand& a, const Operand& b);
Variable ne(const Operand& a, const Operand& b);
Variable operator&(const Variable& a, const Variable& b);
Variable operator|(const Variable& a, const Variable& b);
Variable operator~(const Variable& mask);
/// Takes a where the mask holds, and b elsewhere. A choice between int32 values gives int32.
Variable where(const Variable& mask, const Operand& a, const Operand& b);

// Reductions. Their order of additions does not depend on the number of threads. A mean of nothing is 0 and not NaN,
// so that a rank with an empty batch adds nothing to a loss.

/// A scalar, summed exactly.
Variable sum(const Variable& x);
Variable mean(const Variable& x);
Variable sum(const Variable& x, int dim, bool keepdim = false);
Variable mean(const Variable& x, int dim, bool keepdim = false);
/// Sums over the dimensions along which `shape` broadcasts to x's. This is the gradient of broadcasting.
Variable sum_to_size(const Variable& x, const Shape& shape);
Variable logsumexp(const Variable& x, int dim, bool keepdim = false);
Variable softmax(const Variable& x, int dim);
Variable log_softmax(const Variable& x, int dim);

/// Elements that were chosen along a dimension, and their int32 positions in it.
struct Selected {
  Variable values;
  Variable indices;
};
/// The k largest elements in descending order, or the k smallest in ascending order. NaN comes first either way, and
/// of equal elements the one with the lower index does.
Selected topk(const Variable& x, int64_t k, int dim = -1, bool largest = true);
Selected max(const Variable& x, int dim, bool keepdim = false);
Selected min(const Variable& x, int dim, bool keepdim = false);

/// Multiplies the matrices in the last two dimensions, and broadcasts the dimensions before them. A vector counts as a
/// row on the left and as a column on the right. The operands share a dtype, or Autocast gives them one.
Variable matmul(const Variable& a, const Variable& b);

// Rearranging. Variables are always dense. So reshape, unsqueeze, squeeze and a slice of dimension 0 share x's
// elements, and the other functions copy them.

Variable reshape(const Variable& x, const Shape& shape);
Variable unsqueeze(const Variable& x, int dim);
Variable squeeze(const Variable& x, int dim);
Variable expand(const Variable& x, const Shape& shape);
Variable transpose(const Variable& x, int dim0, int dim1);
/// Dimension i of the result is dimension `order[i]` of x.
Variable permute(const Variable& x, const std::vector<int>& order);
/// Entries `first` to `first + count` of a dimension, like PyTorch's narrow.
Variable slice(const Variable& x, int64_t first, int64_t count, int dim = 0);
Variable concatenate(const std::vector<Variable>& parts, int dim = 0);
inline Variable concatenate(const Variable& a, const Variable& b, int dim = 0) { return concatenate({a, b}, dim); }
/// Picks elements along `dim`. The index is int32, and its shape differs from x's in that dimension alone. For an index
/// that is out of range the CPU throws, and a GPU, which cannot, gives NaN.
Variable gather(const Variable& x, int dim, const Variable& index);

}  // namespace fsdp::nn
