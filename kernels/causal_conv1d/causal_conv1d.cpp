#include "kernels/causal_conv1d/causal_conv1d.h"

#include "kernels/causal_conv1d/calls.h"
#include "kernels/elementwise/elementwise.h"
#include "kernels/operands.h"
#include "runtime/check.h"

namespace fsdp::kernels {
namespace {

call::CausalConv1dInputs conv1d_inputs(const Operands& use, const Tensor& x, const Tensor& weight,
                                       const Tensor& positions) {
  const Shape& shape = x.shape();
  const int64_t taps = weight.shape().columns();
  use.check_fit(shape.dims() == 3 && weight.shape() == Shape{shape[2], 1, taps}, {"x", x}, {"weight", weight},
                "they must be [batch, length, channels] and [channels, 1, taps]");
  require(taps >= 1 && taps <= call::kMostConv1dTaps, "causal_conv1d takes a weight of 1 to {} taps, not {}",
          call::kMostConv1dTaps, taps);
  return {.x = use.in({"x", x}),
          .weight = use.in({"weight", weight}, weight.dtype() == DType::kFloat32 ? DType::kFloat32 : x.dtype()),
          .sequences = {shape[0], shape[1],
                        positions.defined() ? use.array<int32_t>({"positions", positions}, shape.rows()) : nullptr},
          .channels = shape[2],
          .taps = taps};
}

}  // namespace

void causal_conv1d(Executor on, const Tensor& y, const Tensor& x, const Tensor& weight, const Tensor& positions,
                   const Conv1dHistory& history) {
  const Operands use("causal_conv1d", on);
  call::CausalConv1d arguments{.y = use.out({"y", y}, x.dtype()), .in = conv1d_inputs(use, x, weight, positions)};
  use.check_same_shape({"y", y}, {"x", x});
  if (history.before.defined()) {
    require(!positions.defined(), "causal_conv1d takes positions or a history, but not both");
    arguments.history = use.in({"history", history.before}, x.dtype());
    arguments.next_history = use.out({"the next history", history.after}, x.dtype());
    use.check_fit(history.before.shape() == x.shape().with(1, arguments.in.taps - 1), {"history", history.before},
                  {"x", x}, "the first must be [batch, taps - 1, channels]");
    use.check_same_shape({"the next history", history.after}, {"history", history.before});
    if (x.numel() == 0) copy(on, history.after, history.before);
  }
  if (x.numel() > 0) use.launch(arguments);
}

void causal_conv1d_backward(Executor on, const Output& dx, const Output& dweight, const Tensor& dy, const Tensor& x,
                            const Tensor& weight, const Tensor& positions) {
  const Operands use("causal_conv1d_backward", on);
  call::CausalConv1dBackward arguments{.dy = use.in({"dy", dy}, x.dtype()),
                                       .in = conv1d_inputs(use, x, weight, positions)};
  use.check_same_shape({"dy", dy}, {"x", x});
  if (dx.tensor.defined()) {
    arguments.dx = use.out({"dx", dx.tensor}, x.dtype(), dx.write);
    use.check_same_shape({"dx", dx.tensor}, {"x", x});
  }
  if (dweight.tensor.defined()) {
    arguments.dweight = use.wide_out({"dweight", dweight.tensor}, x.dtype(), dweight.write);
    use.check_same_numel({"dweight", dweight.tensor}, {"weight", weight});
  }
  if (x.numel() == 0) return use.clear(arguments.dweight, weight.numel());
  if (dx.tensor.defined() || dweight.tensor.defined()) use.launch(arguments);
}

}  // namespace fsdp::kernels
