// What the functions of fsdp/nn/math.h share: NumPy's rules for shapes, and the gradient that those rules imply.
#pragma once

#include <optional>
#include <string_view>

#include "nn/autograd.h"

namespace fsdp::nn {

/// The shape that both broadcast to, if there is one.
std::optional<Shape> broadcast(const Shape& a, const Shape& b);
inline bool broadcasts_to(const Shape& shape, const Shape& target) { return broadcast(shape, target) == target; }

/// Counts `dim` from the start. Throws, naming the operation, if x is undefined or has no such dimension.
int resolve_dim(std::string_view operation, const Variable& x, int dim);

/// `to` gets x over `divisor`, summed over the dimensions along which `to` broadcasts to x.
void sum_into(Context& context, const kernels::Output& to, Tensor x, float divisor = 1);

/// The dtype of a sum, an exponential or the like of values in `dtype`: under Autocast it is fp32.
inline DType precise_dtype(const Context& context, DType dtype) {
  return context.autocast() || !is_compute_type(dtype) ? DType::kFloat32 : dtype;
}

}  // namespace fsdp::nn
