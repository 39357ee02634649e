#include "kernels/sums/sums.h"

#include "kernels/elementwise/elementwise.h"
#include "kernels/operands.h"
#include "kernels/sums/calls.h"
#include "runtime/check.h"

namespace fsdp::kernels {
namespace {

ExactSum* exact_total(const Operands& use, Operands::Named total) {
  return reinterpret_cast<ExactSum*>(use.array<int64_t>(total, ExactSum::kWords));
}

}  // namespace

Tensor make_exact_total(Backend& backend) {
  Tensor total = Tensor::empty(backend.device(), {ExactSum::kWords}, DType::kInt64);
  zero(backend, total);
  return total;
}

double read_exact_total(Backend& backend, const Tensor& total) {
  ExactSum sum;
  backend.device().download(&sum, exact_total({"read_exact_total", backend}, {"total", total}), sizeof sum);
  return sum.value();
}

void add_exactly(Executor on, const Tensor& total, const Tensor& x) {
  const Operands use("add_exactly", on);
  const call::AddExactly arguments{exact_total(use, {"total", total}), use.array<float>({"x", x}, x.numel()),
                                   x.numel()};
  if (arguments.numel > 0) use.launch(arguments);
}

void add_to_norm(Executor on, const Tensor& total, const Tensor& x, Norm kind) {
  const Operands use("add_to_norm", on);
  const call::AddToNorm arguments{exact_total(use, {"total", total}), use.array<float>({"x", x}, x.numel()), x.numel(),
                                  kind};
  if (arguments.numel > 0) use.launch(arguments);
}

void total(Executor on, const Tensor& y, const Tensor& x) {
  const Operands use("total", on);
  const call::Total arguments{use.array<float>({"y", y}, 1), use.array<float>({"x", x}, x.numel()), x.numel()};
  if (arguments.numel == 0) return use.clear({arguments.y}, 1);
  use.launch(arguments);
}

void clip_factor(Executor on, const Tensor& norm, const Tensor& factor, const Tensor& total, float max_norm, Norm kind,
                 float loss_scale) {
  const Operands use("clip_factor", on);
  require(max_norm >= 0, "clip_factor: max_norm must be at least 0, not {}", max_norm);
  require(loss_scale > 0, "clip_factor: loss_scale must be positive, not {}", loss_scale);
  use.launch(call::ClipFactor{use.array<float>({"norm", norm}, 1), use.array<float>({"factor", factor}, 1),
                              exact_total(use, {"total", total}), kind, max_norm, loss_scale});
}

}  // namespace fsdp::kernels
