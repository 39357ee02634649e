#include "kernels/grouped_matmul/grouped_matmul.h"

#include <algorithm>
#include <limits>

#include "kernels/grouped_matmul/calls.h"
#include "kernels/operands.h"

namespace fsdp::kernels {
namespace {

/// Launches any pass. `y`, `x` and `weights` are the layer's tensors or their gradients, and `write` is for the one of
/// them that the pass computes.
void multiply_groups(const Operands& use, call::GroupedMatmul::Pass pass, Write write, Operands::Named y,
                     Operands::Named x, Operands::Named weights, const Tensor& offsets) {
  using enum call::GroupedMatmul::Pass;
  const Shape& shape = weights.tensor.shape();
  use.check_fit(shape.dims() == 3 && shape[0] >= 1 && shape[2] == x.tensor.shape().columns(), weights, x,
                "the first must be [groups, outputs, inputs], with at least one group");
  use.check_fit(y.tensor.shape() == x.tensor.shape().with(-1, shape[1]), y, x,
                "the first must have the second's rows, and a column for each output of the weights");
  use.check_fit(std::max({x.tensor.shape().rows(), shape[1], shape[2]}) <= std::numeric_limits<int32_t>::max(), weights,
                x, "the rows, the inputs and the outputs must each be fewer than 2^31");
  const Operands::Named& c = pass == kForward ? y : pass == kInput ? x : weights;
  const Operands::Named& a = pass == kForward ? x : y;
  const Operands::Named& b = pass == kWeight ? x : weights;
  const call::GroupedMatmul arguments{.pass = pass,
                                      .c = use.wide_out(c, a.tensor.dtype(), write),
                                      .a = use.in(a),
                                      .b = use.in(b, a.tensor.dtype()),
                                      .offsets = use.array<int32_t>({"offsets", offsets}, shape[0] + 1),
                                      .groups = shape[0],
                                      .rows = x.tensor.shape().rows(),
                                      .inputs = shape[2],
                                      .outputs = shape[1]};
  if (arguments.flops() == 0) return use.clear(arguments.c, c.tensor.numel());
  use.launch(arguments);
}

}  // namespace

void grouped_matmul(Executor on, const Output& y, const Tensor& x, const Tensor& weights, const Tensor& offsets) {
  multiply_groups({"grouped_matmul", on}, call::GroupedMatmul::Pass::kForward, y.write, {"y", y.tensor}, {"x", x},
                  {"weights", weights}, offsets);
}

void grouped_matmul_backward_input(Executor on, const Output& dx, const Tensor& dy, const Tensor& weights,
                                   const Tensor& offsets) {
  multiply_groups({"grouped_matmul_backward_input", on}, call::GroupedMatmul::Pass::kInput, dx.write, {"dy", dy},
                  {"dx", dx.tensor}, {"weights", weights}, offsets);
}

void grouped_matmul_backward_weights(Executor on, const Output& dweights, const Tensor& dy, const Tensor& x,
                                     const Tensor& offsets) {
  multiply_groups({"grouped_matmul_backward_weights", on}, call::GroupedMatmul::Pass::kWeight, dweights.write,
                  {"dy", dy}, {"x", x}, {"dweights", dweights.tensor}, offsets);
}

}  // namespace fsdp::kernels
