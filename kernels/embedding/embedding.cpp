#include "kernels/embedding/embedding.h"

#include "kernels/embedding/calls.h"
#include "kernels/operands.h"

namespace fsdp::kernels {
namespace {

void check_lookup(const Operands& use, Operands::Named rows, Operands::Named table, const Tensor& ids) {
  use.check_fit(rows.tensor.shape().columns() == table.tensor.shape().columns(), rows, table,
                "they must have as many columns");
  use.check_fit(rows.tensor.shape().rows() == ids.numel(), rows, {"ids", ids}, "there must be a row for each id");
}

}  // namespace

void embedding(Executor on, const Tensor& y, const Tensor& table, const Tensor& ids) {
  const Operands use("embedding", on);
  const call::Embedding arguments{.y = use.out({"y", y}, table.dtype()),
                                  .table = use.in({"table", table}),
                                  .ids = use.array<int32_t>({"ids", ids}, ids.numel()),
                                  .count = ids.numel(),
                                  .table_rows = table.shape().rows(),
                                  .columns = table.shape().columns()};
  check_lookup(use, {"y", y}, {"table", table}, ids);
  if (y.numel() > 0) use.launch(arguments);
}

void embedding_backward(Executor on, const Output& dtable, const Tensor& dy, const Tensor& ids, int32_t padding) {
  const Operands use("embedding_backward", on);
  call::EmbeddingBackward arguments{.dtable = use.wide_out({"dtable", dtable.tensor}, dy.dtype(), dtable.write),
                                    .dy = use.in({"dy", dy}),
                                    .ids = use.array<int32_t>({"ids", ids}, ids.numel()),
                                    .count = ids.numel(),
                                    .table_rows = dtable.tensor.shape().rows(),
                                    .columns = dtable.tensor.shape().columns(),
                                    .padding = padding};
  check_lookup(use, {"dy", dy}, {"dtable", dtable.tensor}, ids);
  use.clear(arguments.dtable, dtable.tensor.numel());
  arguments.dtable.add = true;
  if (dy.numel() > 0 && dtable.tensor.numel() > 0) use.launch(arguments);
}

}  // namespace fsdp::kernels
