#include <utility>

#include "kernels/operands.h"
#include "runtime/check.h"

namespace fsdp::kernels {
namespace {

using Named = Operands::Named;

/// Rows and columns.
std::pair<int64_t, int64_t> as_matrix(const Tensor& tensor, bool transposed = false) {
  const Shape& shape = tensor.shape();
  return transposed ? std::pair(shape.columns(), shape.rows()) : std::pair(shape.rows(), shape.columns());
}

call::Out optional_row_gradient(const Operands& use, std::string_view name, const Output& gradient, const Tensor& x) {
  if (!gradient.tensor.defined()) return {};
  use.check_row({name, gradient.tensor}, {"x", x});
  return use.wide_out({name, gradient.tensor}, x.dtype(), gradient.write);
}

void resolve_epilogue(const Operands& use, call::Matmul& arguments, const Tensor& c, const MatmulOptions& options) {
  if (!options.bias.defined() && !options.residual.defined() && !options.activated.defined()) return;
  const DType dtype = arguments.a.dtype;
  if (options.bias.defined()) {
    arguments.bias = use.in({"bias", options.bias}, dtype);
    use.check_row({"bias", options.bias}, {"c", c});
  }
  if (options.residual.defined()) {
    arguments.residual = use.in({"residual", options.residual}, dtype);
    use.check_same_shape({"residual", options.residual}, {"c", c});
  }
  if (options.activated.defined()) {
    arguments.activated = use.out({"activated", options.activated}, dtype);
    arguments.activation = options.activation;
    use.check_same_shape({"activated", options.activated}, {"c", c});
  }
  require(!arguments.c.add && arguments.c.dtype == dtype,
          "matmul: with a bias, a residual or an activation, c must be overwritten and have the dtype of a and b");
}

call::AttentionShape attention_shape(const Operands& use, const Tensor& y, const Tensor& log_sum_exp,
                                     const Tensor& qkv) {
  const Shape& out = y.shape();
  const int64_t heads = log_sum_exp.shape().dims() == 3 ? log_sum_exp.shape()[1] : 0;
  use.check_fit(
      out.dims() == 3 && heads > 0 && log_sum_exp.shape() == Shape{out[0], heads, out[1]} && out[2] % heads == 0,
      {"log_sum_exp", log_sum_exp}, {"y", y}, "they must be [B, H, T] and [B, T, H * D], with H > 0");
  const int64_t size = out[2] / heads;
  const int64_t groups = size > 0 ? (qkv.shape().columns() - out[2]) / (2 * size) : heads;
  use.check_fit(groups > 0 && heads % groups == 0 && qkv.shape() == out.with(2, (heads + 2 * groups) * size),
                {"qkv", qkv}, {"y", y}, "they must be [B, T, (H + 2 * G) * D] and [B, T, H * D], where G divides H");
  return {out[0], out[1], heads, size, heads / groups};
}

void check_lookup(const Operands& use, Named rows, Named table, const Tensor& ids) {
  use.check_fit(rows.tensor.shape().columns() == table.tensor.shape().columns(), rows, table,
                "they must have as many columns");
  use.check_fit(rows.tensor.shape().rows() == ids.numel(), rows, {"ids", ids}, "there must be a row for each id");
}

}  // namespace

void sum_rows(Executor on, const Output& y, const Tensor& x) {
  const Operands use("sum_rows", on);
  const call::SumRows arguments{use.wide_out({"y", y.tensor}, x.dtype(), y.write), use.in({"x", x}),
                                use.repeats({"x", x}, {"y", y.tensor}), y.tensor.numel()};
  if (x.numel() == 0) return use.clear(arguments.y, arguments.columns);
  use.launch(arguments);
}

void matmul(Executor on, const Output& c, const Tensor& a, const Tensor& b, const MatmulOptions& options) {
  const Operands use("matmul", on);
  const auto [m, k] = as_matrix(a, options.transpose_a);
  const auto [inner, n] = as_matrix(b, options.transpose_b);
  call::Matmul arguments{.c = use.wide_out({"c", c.tensor}, a.dtype(), c.write),
                         .a = use.in({"a", a}),
                         .b = use.in({"b", b}, a.dtype()),
                         .m = m,
                         .n = n,
                         .k = k,
                         .transpose_a = options.transpose_a,
                         .transpose_b = options.transpose_b};
  if (k != inner || as_matrix(c.tensor) != std::pair(m, n)) {
    fail("matmul: a {}{} times b {}{} does not give c {}", a.shape(), options.transpose_a ? " transposed" : "",
         b.shape(), options.transpose_b ? " transposed" : "", c.tensor.shape());
  }
  resolve_epilogue(use, arguments, c.tensor, options);
  if (c.tensor.numel() == 0) return;
  if (k > 0) return use.launch(arguments);
  use.clear(arguments.c, m * n);
  if (options.bias.defined()) add(on, c.tensor, c.tensor, options.bias);
  if (options.residual.defined()) add(on, c.tensor, c.tensor, options.residual);
  if (options.activated.defined()) activate(on, options.activated, c.tensor, options.activation);
}

void layer_norm(Executor on, const Tensor& y, const Tensor& statistics, const Tensor& x, const Tensor& weight,
                const Tensor& bias, float epsilon) {
  const Operands use("layer_norm", on);
  const auto [rows, columns] = as_matrix(x);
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
  const auto [rows, columns] = as_matrix(x);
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

void attention(Executor on, const Tensor& y, const Tensor& log_sum_exp, const Tensor& qkv, const DropoutMask& mask) {
  const Operands use("attention", on);
  const call::Attention arguments{.y = use.out({"y", y}, qkv.dtype()),
                                  .log_sum_exp = use.array<float>({"log_sum_exp", log_sum_exp}, log_sum_exp.numel()),
                                  .qkv = use.in({"qkv", qkv}),
                                  .shape = attention_shape(use, y, log_sum_exp, qkv),
                                  .mask = mask};
  use.check_mask(mask);
  if (y.numel() == 0) return use.clear({arguments.log_sum_exp}, log_sum_exp.numel());
  use.launch(arguments);
}

void attention_backward(Executor on, const Tensor& dqkv, const Tensor& dy, const Tensor& y, const Tensor& log_sum_exp,
                        const Tensor& qkv, const DropoutMask& mask) {
  const Operands use("attention_backward", on);
  const call::AttentionBackward arguments{
      .dqkv = use.out({"dqkv", dqkv}, qkv.dtype()),
      .dy = use.in({"dy", dy}, qkv.dtype()),
      .y = use.in({"y", y}, qkv.dtype()),
      .qkv = use.in({"qkv", qkv}),
      .log_sum_exp = use.array<float>({"log_sum_exp", log_sum_exp}, log_sum_exp.numel()),
      .shape = attention_shape(use, y, log_sum_exp, qkv),
      .mask = mask};
  use.check_same_shape({"dqkv", dqkv}, {"qkv", qkv});
  use.check_same_shape({"dy", dy}, {"y", y});
  use.check_mask(mask);
  if (y.numel() > 0) use.launch(arguments);
}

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
