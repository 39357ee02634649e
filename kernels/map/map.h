// One kernel for element-wise functions of operands that broadcast, and for copies that rearrange.
//
// Each tensor has its own dtype: fp32, bf16, fp16, int32 or bool. Functions are computed in fp32, except that copying,
// choosing and comparing int32 values is exact. A result becomes int32 by rounding towards zero and saturating, and
// becomes bool by comparing with zero. Only a floating output can be added to.
#pragma once

#include <span>

#include "kernels/map/functions.h"
#include "kernels/operation.h"

namespace fsdp::kernels {

/// A tensor whose shape broadcasts to the output's, or a number.
struct Term {
  Term(Tensor values) : tensor(std::move(values)) {}  // NOLINT(google-explicit-constructor)
  Term(double value = 0) : number(value) {}           // NOLINT(google-explicit-constructor)

  /// True for an int32 tensor, and for a number that int32 can hold.
  bool is_int32() const;

  Tensor tensor;
  double number = 0;
};

/// y = function(a, b, c). y may be one of the operands.
void map(Executor on, const Output& y, Function function, const Term& a, const Term& b = {}, const Term& c = {});

/// `gradient`, which has dy's shape, gets dy times the derivative of function(a, b) by one operand. An operand that the
/// derivative does not depend on may be any number.
void map_backward(Executor on, const Output& gradient, Function function, Side side, const Tensor& dy, const Term& a,
                  const Term& b = {});

/// Dimension i of y is dimension `order[i]` of x.
void permute(Executor on, const Output& y, const Tensor& x, std::span<const int> order);

/// Copies `count` entries of dimension `dim`, in which alone the shapes of x and y may differ.
void copy_range(Executor on, const Output& y, int64_t y_first, const Tensor& x, int64_t x_first, int64_t count,
                int dim);

}  // namespace fsdp::kernels
