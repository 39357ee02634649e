#include "kernels/glu/glu.h"

#include <utility>

#include "kernels/glu/calls.h"
#include "kernels/operands.h"

namespace fsdp::kernels {
namespace {

/// Checks both factors against the product, and returns their first elements.
std::pair<call::Out, call::Out> resolve_factors(const Operands& use, Operands::Named gate, Operands::Named up,
                                                Operands::Named product) {
  const Shape& shape = product.tensor.shape();
  const DType dtype = product.tensor.dtype();
  const call::Out first = use.out(gate, dtype);
  if (up.tensor.defined()) {
    use.check_same_shape(gate, product);
    use.check_same_shape(up, product);
    return {first, use.out(up, dtype)};
  }
  use.check_fit(shape.dims() > 0 && gate.tensor.shape() == shape.with(-1, 2 * shape.columns()), gate, product,
                "without up, the first must be twice as wide");
  if (first.data == nullptr) return {first, first};
  return {first, {static_cast<std::byte*>(first.data) + shape.columns() * size_of(dtype), dtype}};
}

call::GluInputs glu_inputs(const Operands& use, const GateAndUp& x, Operands::Named product, Gate function) {
  const auto [gate, up] = resolve_factors(use, {"gate", x.gate}, {"up", x.up}, product);
  return {.gate = {gate.data, gate.dtype},
          .up = {up.data, up.dtype},
          .rows = product.tensor.shape().rows(),
          .columns = product.tensor.shape().columns(),
          .stride = x.gate.shape().columns(),
          .function = function};
}

}  // namespace

void glu(Executor on, const Tensor& y, const GateAndUp& x, Gate function) {
  const Operands use("glu", on);
  const call::Glu arguments{use.out({"y", y}), glu_inputs(use, x, {"y", y}, function)};
  if (y.numel() > 0) use.launch(arguments);
}

void glu_backward(Executor on, const GateAndUp& dx, const Tensor& dy, const GateAndUp& x, Gate function) {
  const Operands use("glu_backward", on);
  const auto [dgate, dup] = resolve_factors(use, {"dgate", dx.gate}, {"dup", dx.up}, {"dy", dy});
  use.check_same_shape({"dgate", dx.gate}, {"gate", x.gate});
  const call::GluBackward arguments{dgate, dup, use.in({"dy", dy}), glu_inputs(use, x, {"dy", dy}, function)};
  if (dy.numel() > 0) use.launch(arguments);
}

}  // namespace fsdp::kernels
