#include "kernels/axis/axis.h"

#include <limits>

#include "kernels/axis/calls.h"
#include "kernels/operands.h"
#include "runtime/check.h"

namespace fsdp::kernels {
namespace {

call::Lines lines_of(const Tensor& x, int dim) {
  const Shape& shape = x.shape();
  call::Lines lines{1, shape[dim], 1};
  if (dim < 0) dim += shape.dims();
  for (int before = 0; before < dim; ++before) lines.outer *= shape[before];
  for (int after = dim + 1; after < shape.dims(); ++after) lines.inner *= shape[after];
  return lines;
}

/// The int32 tensor that has a line for each line of `whole`.
int32_t* positions_in(const Operands& use, Operands::Named index, Operands::Named whole, int dim) {
  use.check_fit(index.tensor.shape().with(dim, 0) == whole.tensor.shape().with(dim, 0), index, whole,
                "they may differ in the chosen dimension alone");
  return use.array<int32_t>(index, index.tensor.numel());
}

}  // namespace

void sum_along(Executor on, const Output& y, const Tensor& x, int dim, float divisor) {
  const Operands use("sum_along", on);
  const call::SumAlong arguments{use.out({"y", y.tensor}, y.write), use.in({"x", x}), lines_of(x, dim), divisor};
  use.check_fit(y.tensor.numel() == arguments.lines.count(), {"y", y.tensor}, {"x", x},
                "y must have an element for each line of x");
  if (x.numel() == 0) return use.clear(arguments.y, y.tensor.numel());
  use.launch(arguments);
}

void top_k(Executor on, const Tensor& indices, const Tensor& x, int dim, bool largest) {
  const Operands use("top_k", on);
  const call::TopK arguments{positions_in(use, {"indices", indices}, {"x", x}, dim), use.in({"x", x}), lines_of(x, dim),
                             indices.shape()[dim], largest};
  use.check_fit(arguments.k <= arguments.lines.length, {"indices", indices}, {"x", x}, "x must be at least as long");
  require(arguments.lines.length <= std::numeric_limits<int32_t>::max(), "top_k: int32 cannot number {} elements",
          arguments.lines.length);
  if (indices.numel() > 0) use.launch(arguments);
}

void gather_elements(Executor on, const Tensor& y, const Tensor& x, const Tensor& index, int dim) {
  const Operands use("gather_elements", on);
  const call::GatherElements arguments{.y = use.address({"y", y}),
                                       .x = use.address({"x", x}),
                                       .index = positions_in(use, {"index", index}, {"x", x}, dim),
                                       .lines = lines_of(x, dim),
                                       .picks = index.shape()[dim],
                                       .element_bytes = size_of(x.dtype())};
  use.check_same_shape({"y", y}, {"index", index});
  require(y.dtype() == x.dtype() && arguments.element_bytes <= 4,
          "gather_elements: x and y must share a dtype of at most 4 bytes, but are {} and {}", x.dtype(), y.dtype());
  if (y.numel() > 0) use.launch(arguments);
}

void scatter_add(Executor on, const Tensor& y, const Tensor& x, const Tensor& index, int dim) {
  const Operands use("scatter_add", on);
  const call::ScatterAdd arguments{use.out({"y", y}, Write::kAdd), use.in({"x", x}),
                                   positions_in(use, {"index", index}, {"y", y}, dim), lines_of(y, dim),
                                   index.shape()[dim]};
  use.check_same_shape({"x", x}, {"index", index});
  if (x.numel() > 0) use.launch(arguments);
}

}  // namespace fsdp::kernels
