#include "kernels/pooling/pooling.h"

#include "kernels/convolution/sliding.h"
#include "kernels/operands.h"
#include "kernels/pooling/calls.h"
#include "runtime/check.h"

namespace fsdp::kernels {
namespace {

using Named = Operands::Named;

call::PoolShape pool_shape(std::string_view kernel, const Shape& x, const PoolWindow& window) {
  require_images(kernel, x);
  const auto& [size, stride, padding] = window;
  require(2 * padding.height <= size.height && 2 * padding.width <= size.width,
          "{}: a padding of {} by {} is more than half the window's {} by {}", kernel, padding.height, padding.width,
          size.height, size.width);
  return {x[0], x[3], slide(kernel, "height", {x[1], 0, size.height, stride.height, padding.height, 1}),
          slide(kernel, "width", {x[2], 0, size.width, stride.width, padding.width, 1})};
}

Shape result_of(const call::PoolShape& shape) {
  return {shape.batch, shape.down.outputs, shape.across.outputs, shape.channels};
}

/// Returns `shape`, if it gives y.
call::PoolShape check_result(std::string_view kernel, const call::PoolShape& shape, Named y) {
  require_shape(kernel, y, result_of(shape));
  return shape;
}

void check_winners(const Operands& use, const Tensor& winners, Named y, const PoolWindow& window) {
  constexpr int64_t kMaxPlaces = 256;  // bf16 has every integer up to here.
  require(window.size.height * window.size.width <= kMaxPlaces,
          "max_pool: a window of {} by {} is past the limit of {} places. Pool in two steps", window.size.height,
          window.size.width, kMaxPlaces);
  use.check_same_shape({"winners", winners}, y);
}

void check_gate(const Operands& use, const Tensor& x, const Tensor& gate) {
  use.check_fit(x.shape().dims() == 4 && gate.shape() == Shape{x.shape()[0], x.shape()[3]}, {"gate", gate}, {"x", x},
                "they must be [batch, channels] and [batch, height, width, channels]");
}

}  // namespace

Shape pooled_shape(const Shape& x, const PoolWindow& window) { return result_of(pool_shape("pooling", x, window)); }

void max_pool(Executor on, const Tensor& y, const Tensor& winners, const Tensor& x, const PoolWindow& window) {
  constexpr std::string_view kName = "max_pool";
  const Operands use(kName, on);
  const call::Pool arguments{use.out({"y", y}, x.dtype()), use.out({"winners", winners}, DType::kBFloat16),
                             use.in({"x", x}), check_result(kName, pool_shape(kName, x.shape(), window), {"y", y})};
  check_winners(use, winners, {"y", y}, window);
  if (y.numel() > 0) use.launch(arguments);
}

void max_pool_backward(Executor on, const Output& dx, const Tensor& dy, const Tensor& winners,
                       const PoolWindow& window) {
  constexpr std::string_view kName = "max_pool_backward";
  const Operands use(kName, on);
  const call::PoolBackward arguments{use.out({"dx", dx.tensor}, dy.dtype(), dx.write), use.in({"dy", dy}),
                                     use.in({"winners", winners}, DType::kBFloat16),
                                     check_result(kName, pool_shape(kName, dx.tensor.shape(), window), {"dy", dy})};
  check_winners(use, winners, {"dy", dy}, window);
  if (dy.numel() > 0) use.launch(arguments);
}

void average_pool(Executor on, const Tensor& y, const Tensor& x, const PoolWindow& window) {
  constexpr std::string_view kName = "average_pool";
  const Operands use(kName, on);
  const call::Pool arguments{.y = use.out({"y", y}, x.dtype()),
                             .x = use.in({"x", x}),
                             .shape = check_result(kName, pool_shape(kName, x.shape(), window), {"y", y})};
  if (y.numel() > 0) use.launch(arguments);
}

void average_pool_backward(Executor on, const Output& dx, const Tensor& dy, const PoolWindow& window) {
  constexpr std::string_view kName = "average_pool_backward";
  const Operands use(kName, on);
  const call::PoolBackward arguments{
      .dx = use.out({"dx", dx.tensor}, dy.dtype(), dx.write),
      .dy = use.in({"dy", dy}),
      .shape = check_result(kName, pool_shape(kName, dx.tensor.shape(), window), {"dy", dy})};
  if (dy.numel() > 0) use.launch(arguments);
}

void gate_channels(Executor on, const Tensor& y, const Tensor& x, const Tensor& gate) {
  const Operands use("gate_channels", on);
  check_gate(use, x, gate);
  use.check_same_shape({"y", y}, {"x", x});
  const Shape& shape = x.shape();
  const call::GateChannels arguments{
      use.out({"y", y}, x.dtype()), use.in({"x", x}), use.in({"gate", gate}, x.dtype()), shape[0],
      shape[1] * shape[2],          shape[3]};
  if (x.numel() > 0) use.launch(arguments);
}

void gate_channels_backward(Executor on, const Tensor& dx, const Tensor& dgate, const Tensor& dy, const Tensor& x,
                            const Tensor& gate) {
  const Operands use("gate_channels_backward", on);
  check_gate(use, x, gate);
  use.check_same_shape({"dx", dx}, {"x", x});
  use.check_same_shape({"dy", dy}, {"x", x});
  use.check_same_shape({"dgate", dgate}, {"gate", gate});
  const call::GateChannelsBackward arguments{.dx = use.out({"dx", dx}, x.dtype()),
                                             .dgate = use.out({"dgate", dgate}, x.dtype()),
                                             .dy = use.in({"dy", dy}, x.dtype()),
                                             .x = use.in({"x", x}),
                                             .gate = use.in({"gate", gate}, x.dtype()),
                                             .batch = x.shape()[0],
                                             .pixels = x.shape()[1] * x.shape()[2],
                                             .channels = x.shape()[3]};
  if (x.numel() == 0) return use.clear(arguments.dgate, dgate.numel());
  use.launch(arguments);
}

}  // namespace fsdp::kernels
