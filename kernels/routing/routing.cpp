#include "kernels/routing/routing.h"

#include <limits>

#include "kernels/operands.h"
#include "kernels/routing/calls.h"
#include "runtime/check.h"

namespace fsdp::kernels {
namespace {

call::TokenRows map_rows(const Operands& use, Operands::Named tokens, const Tensor& rows, const Tensor& positions,
                         const Tensor& weights) {
  const Shape& shape = tokens.tensor.shape();
  use.check_fit(positions.shape().rows() == shape.rows(), {"positions", positions}, tokens,
                "they must have as many rows");
  use.check_fit(rows.shape().columns() == shape.columns(), {"rows", rows}, tokens, "they must have as many columns");
  return {.positions = use.array<int32_t>({"positions", positions}, rows.shape().rows()),
          .weights = weights.defined() ? use.array<float>({"weights", weights}, positions.numel()) : nullptr,
          .tokens = shape.rows(),
          .per_token = positions.shape().columns(),
          .columns = shape.columns()};
}

}  // namespace

void sort_choices(Executor on, const Tensor& positions, const Tensor& offsets, const Tensor& counts,
                  const Tensor& choices) {
  const Operands use("sort_choices", on);
  constexpr int64_t kLimit = std::numeric_limits<int32_t>::max();
  require(counts.numel() >= 1 && counts.numel() < kLimit, "sort_choices: there cannot be {} experts", counts.numel());
  require(choices.numel() <= kLimit, "sort_choices: {} choices are past the limit of {}. Use smaller batches",
          choices.numel(), kLimit);
  use.launch(call::SortChoices{.positions = use.array<int32_t>({"positions", positions}, choices.numel()),
                               .offsets = use.array<int32_t>({"offsets", offsets}, counts.numel() + 1),
                               .counts = use.array<float>({"counts", counts}, counts.numel()),
                               .choices = use.array<int32_t>({"choices", choices}, choices.numel()),
                               .count = choices.numel(),
                               .experts = static_cast<int32_t>(counts.numel())});
}

void dispatch_rows(Executor on, const Output& rows, const Tensor& x, const Tensor& positions, const Tensor& weights) {
  const Operands use("dispatch_rows", on);
  const call::DispatchRows arguments{.rows = use.out({"rows", rows.tensor}, x.dtype(), rows.write),
                                     .x = use.in({"x", x}),
                                     .map = map_rows(use, {"x", x}, rows.tensor, positions, weights)};
  if (rows.tensor.numel() > 0) use.launch(arguments);
}

void combine_rows(Executor on, const Output& y, const Tensor& rows, const Tensor& positions, const Tensor& weights) {
  const Operands use("combine_rows", on);
  const call::CombineRows arguments{.y = use.wide_out({"y", y.tensor}, rows.dtype(), y.write),
                                    .rows = use.in({"rows", rows}),
                                    .map = map_rows(use, {"y", y.tensor}, rows, positions, weights)};
  if (y.tensor.numel() > 0) use.launch(arguments);
}

void combine_rows_backward_weights(Executor on, const Output& dweights, const Tensor& dy, const Tensor& rows,
                                   const Tensor& positions) {
  const Operands use("combine_rows_backward_weights", on);
  const call::CombineRowsBackwardWeights arguments{
      .dweights = use.out({"dweights", dweights.tensor}, DType::kFloat32, dweights.write),
      .dy = use.in({"dy", dy}, rows.dtype()),
      .rows = use.in({"rows", rows}),
      .map = map_rows(use, {"dy", dy}, rows, positions, {})};
  use.check_same_numel({"dweights", dweights.tensor}, {"positions", positions});
  if (rows.numel() == 0) return use.clear(arguments.dweights, positions.numel());
  use.launch(arguments);
}

}  // namespace fsdp::kernels
