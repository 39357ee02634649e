#include "kernels/sum_rows/sum_rows.h"

#include "kernels/operands.h"
#include "kernels/sum_rows/calls.h"

namespace fsdp::kernels {

void sum_rows(Executor on, const Output& y, const Tensor& x) {
  const Operands use("sum_rows", on);
  const call::SumRows arguments{use.wide_out({"y", y.tensor}, x.dtype(), y.write), use.in({"x", x}),
                                use.repeats({"x", x}, {"y", y.tensor}), y.tensor.numel()};
  if (x.numel() == 0) return use.clear(arguments.y, arguments.columns);
  use.launch(arguments);
}

}  // namespace fsdp::kernels
