#include "fsdp/nn/vision.h"

#include <cmath>

#include "fsdp/nn/functional.h"
#include "kernels/kernels.h"
#include "nn/autograd.h"
#include "nn/weighted.h"
#include "runtime/check.h"

namespace fsdp::nn {

Variable conv2d(const Variable& x, const Variable& weight, const Variable& bias, const ConvolutionOptions& options) {
  Context& context = x.context();
  const Shape shape = kernels::convolved_shape(x.shape(), weight.shape(), options);
  const Weighted in = Weighted::cast("conv2d", x, weight, bias);
  const DType dtype = in.x.dtype();
  Tensor y = context.empty(shape, dtype);
  kernels::convolution(context.backend(), y, value_of(in.x), passing_cast(context, value_of(in.weight), dtype),
                       options);
  if (bias.defined()) kernels::add(context.backend(), y, y, passing_cast(context, value_of(in.bias), dtype));

  // The input is needed only for the weight's gradient.
  auto backward = [input = weight.requires_grad() ? value_of(in.x) : Tensor(), w = value_of(in.weight),
                   options](const Gradients& d) {
    const Tensor& dy = d.of_output;
    if (d.wanted(0))
      kernels::convolution_backward_input(d.backend, d.of(0), dy, passing_cast(d.context, w, dy.dtype()), options);
    if (d.wanted(1)) kernels::convolution_backward_weight(d.backend, d.of(1), dy, input, options);
    if (d.wanted(2)) kernels::sum_rows(d.backend, d.of(2), dy);
  };
  return record(std::move(y), {in.x, in.weight, in.bias}, std::move(backward));
}

Variable max_pool2d(const Variable& x, const PoolWindow& window) {
  Context& context = x.context();
  Tensor y = context.empty(kernels::pooled_shape(x.shape(), window), x.dtype());
  const Tensor winners = context.empty(y.shape(), DType::kBFloat16);
  kernels::max_pool(context.backend(), y, winners, value_of(x), window);
  return record(std::move(y), {x}, [winners, window](const Gradients& d) {
    kernels::max_pool_backward(d.backend, d.of(0), d.of_output, winners, window);
  });
}

Variable avg_pool2d(const Variable& x, const PoolWindow& window) {
  Tensor y = x.context().empty(kernels::pooled_shape(x.shape(), window), x.dtype());
  kernels::average_pool(x.context().backend(), y, value_of(x), window);
  return record(std::move(y), {x}, [window](const Gradients& d) {
    kernels::average_pool_backward(d.backend, d.of(0), d.of_output, window);
  });
}

Variable global_avg_pool(const Variable& x) {
  const Shape& shape = x.shape();
  require(shape.dims() == 4, "global_avg_pool needs images of [batch, height, width, channels], not {}", shape);
  return reshape(avg_pool2d(x, {.size = {shape[1], shape[2]}}), {shape[0], shape[3]});
}

Variable gate_channels(const Variable& x, const Variable& gate) {
  if (gate.dtype() != x.dtype()) return gate_channels(x, cast(gate, x.dtype()));
  Tensor y = x.context().empty(x.shape(), x.dtype());
  kernels::gate_channels(x.context().backend(), y, value_of(x), value_of(gate));
  return record(std::move(y), {x, gate}, [input = value_of(x), logits = value_of(gate)](const Gradients& d) {
    Tensor dx = d.context.empty(input.shape(), input.dtype());
    Tensor dgate = d.context.empty(logits.shape(), logits.dtype());
    kernels::gate_channels_backward(d.backend, dx, dgate, d.of_output, input, logits);
    d.give(0, std::move(dx));
    d.give(1, std::move(dgate));
  });
}

Conv2d::Conv2d(int64_t inputs, int64_t outputs, Extent size, const Conv2dOptions& options)
    : options_{options.stride, options.padding, options.dilation, options.groups} {
  require(options.groups >= 1 && inputs >= 1 && outputs >= 1 && inputs % options.groups == 0 &&
              outputs % options.groups == 0 && size.height >= 1 && size.width >= 1,
          "a convolution of {} by {} cannot take {} channels to {} in {} group(s). All must be positive, and the "
          "groups must divide the channels",
          size.height, size.width, inputs, outputs, options.groups);
  const Shape shape{outputs, inputs / options.groups, size.height, size.width};
  const Init uniform = Init::uniform(1 / std::sqrt(static_cast<float>(shape.with(0, 1).numel())));
  weight = add_parameter("weight", shape, options.init.value_or(uniform));
  if (options.bias) bias = add_parameter("bias", {outputs}, options.init ? Init::constant(0) : uniform);
}

}  // namespace fsdp::nn
