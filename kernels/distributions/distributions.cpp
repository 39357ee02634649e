#include "kernels/distributions/distributions.h"

#include <limits>

#include "kernels/distributions/calls.h"
#include "kernels/elementwise/elementwise.h"
#include "kernels/operands.h"
#include "runtime/check.h"

namespace fsdp::kernels {

void log_softmax(Executor on, const Tensor& y, const Tensor& x, float factor, const Tensor& shift) {
  const Operands use("log_softmax", on);
  use.check_same_shape({"y", y}, {"x", x});
  const int64_t columns = x.shape().columns();
  const call::LogSoftmax arguments{.y = use.array<float>({"y", y}, x.numel()),
                                   .x = use.array<float>({"x", x}, x.numel()),
                                   .shift = shift.defined() ? use.array<float>({"shift", shift}, columns) : nullptr,
                                   .rows = x.shape().rows(),
                                   .columns = columns,
                                   .factor = factor};
  if (x.numel() > 0) use.launch(arguments);
}

void log_sum_exp_columns(Executor on, const Tensor& y, const Tensor& x, float factor) {
  const Operands use("log_sum_exp_columns", on);
  require(factor > 0, "log_sum_exp_columns: the factor must be positive, not {}", factor);
  const call::LogSumExpColumns arguments{use.array<float>({"y", y}, x.shape().columns()),
                                         use.array<float>({"x", x}, x.numel()), x.shape().rows(), x.shape().columns(),
                                         factor};
  if (x.numel() == 0) return fill(on, y, -std::numeric_limits<float>::infinity());
  use.launch(arguments);
}

void soft_cross_entropy(Executor on, const Tensor& losses, const Tensor& log_p, const Tensor& log_q) {
  const Operands use("soft_cross_entropy", on);
  use.check_same_shape({"log_q", log_q}, {"log_p", log_p});
  const call::SoftCrossEntropy arguments{.losses = use.array<float>({"losses", losses}, log_p.shape().rows()),
                                         .log_p = use.array<float>({"log_p", log_p}, log_p.numel()),
                                         .log_q = use.array<float>({"log_q", log_q}, log_p.numel()),
                                         .rows = log_p.shape().rows(),
                                         .columns = log_p.shape().columns()};
  if (log_p.numel() == 0) return use.clear({arguments.losses}, arguments.rows);
  use.launch(arguments);
}

void soft_cross_entropy_backward(Executor on, const Output& dx, const Tensor& dloss, const Tensor& log_p,
                                 const Tensor& log_q, float factor) {
  const Operands use("soft_cross_entropy_backward", on);
  use.check_same_shape({"log_q", log_q}, {"log_p", log_p});
  use.check_same_shape({"dx", dx.tensor}, {"log_p", log_p});
  const call::SoftCrossEntropyBackward arguments{.dx = use.out({"dx", dx.tensor}, DType::kFloat32, dx.write),
                                                 .log_p = use.array<float>({"log_p", log_p}, log_p.numel()),
                                                 .log_q = use.array<float>({"log_q", log_q}, log_p.numel()),
                                                 .dloss = use.array<float>({"dloss", dloss}, 1),
                                                 .numel = log_p.numel(),
                                                 .factor = factor};
  if (log_p.numel() > 0) use.launch(arguments);
}

}  // namespace fsdp::kernels
