#include "kernels/convolution/convolution.h"

#include "kernels/convolution/calls.h"
#include "kernels/convolution/sliding.h"
#include "kernels/operands.h"
#include "runtime/check.h"

namespace fsdp::kernels {
namespace {

using Named = Operands::Named;
using Pass = call::Convolution::Pass;

call::ConvolutionShape convolution_shape(std::string_view kernel, const Shape& x, const Shape& weight,
                                         const ConvolutionOptions& options) {
  require_images(kernel, x);
  const auto& [stride, padding, dilation, groups] = options;
  require(
      weight.dims() == 4 && weight.numel() > 0 && groups >= 1 && weight[0] % groups == 0 && weight[1] * groups == x[3],
      "{}: a weight of {} in {} group(s) does not fit images of {}. It must be [outputs, inputs / groups, height, "
      "width], and channels come last in images",
      kernel, weight, groups, x);
  return {x[0],
          x[3],
          weight[0],
          groups,
          slide(kernel, "height", {x[1], 0, weight[2], stride.height, padding.height, dilation.height}),
          slide(kernel, "width", {x[2], 0, weight[3], stride.width, padding.width, dilation.width})};
}

Shape result_of(const call::ConvolutionShape& shape) {
  return {shape.batch, shape.down.outputs, shape.across.outputs, shape.out_channels};
}

/// Returns `shape`, if it gives y.
call::ConvolutionShape check_result(std::string_view kernel, const call::ConvolutionShape& shape, Named y) {
  require_shape(kernel, y, result_of(shape));
  return shape;
}

}  // namespace

Shape convolved_shape(const Shape& x, const Shape& weight, const ConvolutionOptions& options) {
  return result_of(convolution_shape("convolution", x, weight, options));
}

void convolution(Executor on, const Tensor& y, const Tensor& x, const Tensor& weight,
                 const ConvolutionOptions& options) {
  constexpr std::string_view kName = "convolution";
  const Operands use(kName, on);
  const call::Convolution arguments{
      .result = use.out({"y", y}, x.dtype()),
      .x = use.in({"x", x}),
      .weight = use.in({"weight", weight}, x.dtype()),
      .shape = check_result(kName, convolution_shape(kName, x.shape(), weight.shape(), options), {"y", y}),
      .pass = Pass::kForward};
  if (y.numel() > 0) use.launch(arguments);
}

void convolution_backward_input(Executor on, const Output& dx, const Tensor& dy, const Tensor& weight,
                                const ConvolutionOptions& options) {
  constexpr std::string_view kName = "convolution_backward_input";
  const Operands use(kName, on);
  const call::Convolution arguments{
      .result = use.out({"dx", dx.tensor}, dy.dtype(), dx.write),
      .weight = use.in({"weight", weight}, dy.dtype()),
      .y = use.in({"dy", dy}),
      .shape = check_result(kName, convolution_shape(kName, dx.tensor.shape(), weight.shape(), options), {"dy", dy}),
      .pass = Pass::kBackwardInput};
  if (dy.numel() > 0) use.launch(arguments);
}

void convolution_backward_weight(Executor on, const Output& dweight, const Tensor& dy, const Tensor& x,
                                 const ConvolutionOptions& options) {
  constexpr std::string_view kName = "convolution_backward_weight";
  const Operands use(kName, on);
  const call::Convolution arguments{
      .result = use.wide_out({"dweight", dweight.tensor}, x.dtype(), dweight.write),
      .x = use.in({"x", x}),
      .y = use.in({"dy", dy}, x.dtype()),
      .shape = check_result(kName, convolution_shape(kName, x.shape(), dweight.tensor.shape(), options), {"dy", dy}),
      .pass = Pass::kBackwardWeight};
  if (dy.numel() == 0) return use.clear(arguments.result, dweight.tensor.numel());
  use.launch(arguments);
}

}  // namespace fsdp::kernels
