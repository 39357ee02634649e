#include "kernels/rms_norm/rms_norm.h"

#include "kernels/operands.h"
#include "kernels/rms_norm/calls.h"

namespace fsdp::kernels {

void rms_norm(Executor on, const Tensor& y, const Tensor& inverse_rms, const Tensor& x, const Tensor& weight,
              float epsilon, float offset) {
  const Operands use("rms_norm", on);
  const call::RmsNorm arguments{.y = use.out({"y", y}, x.dtype()),
                                .inverse_rms = use.array<float>({"inverse_rms", inverse_rms}, x.shape().rows()),
                                .x = use.in({"x", x}),
                                .weight = use.in({"weight", weight}, x.dtype()),
                                .rows = x.shape().rows(),
                                .columns = x.shape().columns(),
                                .epsilon = epsilon,
                                .offset = offset};
  use.check_same_shape({"y", y}, {"x", x});
  use.check_row({"weight", weight}, {"x", x});
  if (x.numel() == 0) return use.clear({arguments.inverse_rms}, arguments.rows);
  use.launch(arguments);
}

void rms_norm_backward(Executor on, const Output& dx, const Output& dweight, const Tensor& dy, const Tensor& x,
                       const Tensor& inverse_rms, const Tensor& weight, float offset) {
  const Operands use("rms_norm_backward", on);
  call::RmsNormBackward arguments{.dy = use.in({"dy", dy}, x.dtype()),
                                  .x = use.in({"x", x}),
                                  .weight = use.in({"weight", weight}, x.dtype()),
                                  .inverse_rms = use.array<float>({"inverse_rms", inverse_rms}, x.shape().rows()),
                                  .rows = x.shape().rows(),
                                  .columns = x.shape().columns(),
                                  .offset = offset};
  use.check_same_shape({"dy", dy}, {"x", x});
  use.check_row({"weight", weight}, {"x", x});
  if (dx.tensor.defined()) {
    arguments.dx = use.out({"dx", dx.tensor}, x.dtype(), dx.write);
    use.check_same_shape({"dx", dx.tensor}, {"x", x});
  }
  if (dweight.tensor.defined()) {
    arguments.dweight = use.wide_out({"dweight", dweight.tensor}, x.dtype(), dweight.write);
    use.check_row({"dweight", dweight.tensor}, {"x", x});
  }
  if (x.numel() == 0) return use.clear(arguments.dweight, arguments.columns);
  if (dx.tensor.defined() || dweight.tensor.defined()) use.launch(arguments);
}

}  // namespace fsdp::kernels
