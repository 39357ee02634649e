#include "kernels/layer_norm/layer_norm.h"

#include "kernels/layer_norm/calls.h"
#include "kernels/operands.h"

namespace fsdp::kernels {
namespace {

call::Out optional_row_gradient(const Operands& use, std::string_view name, const Output& gradient, const Tensor& x) {
  if (!gradient.tensor.defined()) return {};
  use.check_row({name, gradient.tensor}, {"x", x});
  return use.wide_out({name, gradient.tensor}, x.dtype(), gradient.write);
}

}  // namespace

void layer_norm(Executor on, const Tensor& y, const Tensor& statistics, const Tensor& x, const Tensor& weight,
                const Tensor& bias, float epsilon) {
  const Operands use("layer_norm", on);
  const int64_t rows = x.shape().rows();
  const int64_t columns = x.shape().columns();
  const call::LayerNorm arguments{.y = use.out({"y", y}, x.dtype()),
                                  .statistics = use.array<float>({"statistics", statistics}, 2 * rows),
                                  .x = use.in({"x", x}),
                                  .weight = use.in({"weight", weight}, x.dtype()),
                                  .bias = use.in({"bias", bias}, x.dtype()),
                                  .rows = rows,
                                  .columns = columns,
                                  .epsilon = epsilon};
  use.check_same_shape({"y", y}, {"x", x});
  use.check_row({"weight", weight}, {"x", x});
  use.check_row({"bias", bias}, {"x", x});
  if (x.numel() == 0) return use.clear({arguments.statistics}, 2 * rows);
  use.launch(arguments);
}

void layer_norm_backward(Executor on, const Output& dx, const Output& dweight, const Output& dbias, const Tensor& dy,
                         const Tensor& x, const Tensor& statistics, const Tensor& weight) {
  const Operands use("layer_norm_backward", on);
  const int64_t rows = x.shape().rows();
  const int64_t columns = x.shape().columns();
  const call::LayerNormBackward arguments{
      .dx = dx.tensor.defined() ? use.out({"dx", dx.tensor}, x.dtype(), dx.write) : call::Out{},
      .dweight = optional_row_gradient(use, "dweight", dweight, x),
      .dbias = optional_row_gradient(use, "dbias", dbias, x),
      .dy = use.in({"dy", dy}, x.dtype()),
      .x = use.in({"x", x}),
      .weight = use.in({"weight", weight}, x.dtype()),
      .statistics = use.array<float>({"statistics", statistics}, 2 * rows),
      .rows = rows,
      .columns = columns};
  if (dx.tensor.defined()) use.check_same_shape({"dx", dx.tensor}, {"x", x});
  use.check_same_shape({"dy", dy}, {"x", x});
  use.check_row({"weight", weight}, {"x", x});
  if (x.numel() == 0) {
    use.clear(arguments.dweight, columns);
    use.clear(arguments.dbias, columns);
  } else if (dx.tensor.defined() || dweight.tensor.defined() || dbias.tensor.defined()) {
    use.launch(arguments);
  }
}

}  // namespace fsdp::kernels
