// The functions of fsdp/nn/math.h that move elements without changing them.
#include <algorithm>
#include <numeric>

#include "fsdp/nn/math.h"
#include "kernels/map/map.h"
#include "nn/broadcast.h"
#include "runtime/check.h"

namespace fsdp::nn {
namespace {

std::vector<int64_t> extents_of(const Shape& shape) { return {shape.extents().begin(), shape.extents().end()}; }

/// kernels::copy_range, by the plainer kernel where the range is all in one piece.
void copy_entries(Backend& backend, const kernels::Output& y, int64_t y_first, const Tensor& x, int64_t x_first,
                  int64_t count, int dim) {
  if (dim > 0 || !is_compute_type(x.dtype())) return kernels::copy_range(backend, y, y_first, x, x_first, count, dim);
  kernels::copy(backend, {y.tensor.slice(y_first, count), y.write}, x.slice(x_first, count));
}

}  // namespace

Variable reshape(const Variable& x, const Shape& shape) {
  return record(value_of(x).reshape(shape), {x},
                [before = x.shape()](const Gradients& d) { d.give(0, d.of_output.reshape(before)); });
}

Variable unsqueeze(const Variable& x, int dim) {
  const int dims = x.shape().dims() + 1;
  require(dim >= -dims && dim < dims, "unsqueeze cannot put a dimension at position {} of shape {}", dim, x.shape());
  std::vector<int64_t> extents = extents_of(x.shape());
  extents.insert(extents.begin() + (dim < 0 ? dim + dims : dim), 1);
  return reshape(x, Shape(extents));
}

Variable squeeze(const Variable& x, int dim) {
  dim = resolve_dim("squeeze", x, dim);
  require(x.shape()[dim] == 1, "squeeze cannot remove dimension {} of shape {}, whose extent is not 1", dim, x.shape());
  std::vector<int64_t> extents = extents_of(x.shape());
  extents.erase(extents.begin() + dim);
  return reshape(x, Shape(extents));
}

Variable expand(const Variable& x, const Shape& shape) {
  if (x.shape() == shape) return x;
  require(broadcasts_to(x.shape(), shape), "expand cannot broadcast shape {} to {}", x.shape(), shape);
  Tensor y = x.context().empty(shape, x.dtype());
  kernels::map(x.context().backend(), y, kernels::Function::kIdentity, value_of(x));
  return record(std::move(y), {x}, [](const Gradients& d) { sum_into(d.context, d.of(0), d.of_output); });
}

Variable transpose(const Variable& x, int dim0, int dim1) {
  std::vector<int> order(x.shape().dims());
  std::iota(order.begin(), order.end(), 0);
  dim0 = resolve_dim("transpose", x, dim0);
  dim1 = resolve_dim("transpose", x, dim1);
  std::swap(order[dim0], order[dim1]);
  return permute(x, order);
}

Variable permute(const Variable& x, const std::vector<int>& order) {
  const int dims = x.shape().dims();
  require(std::ssize(order) == dims, "permute needs an order of {} dimensions for shape {}, not of {}", dims, x.shape(),
          order.size());
  std::vector<int> forth;
  std::vector<int> back(dims, -1);
  std::vector<int64_t> extents;
  for (const int given : order) {
    const int dim = resolve_dim("permute", x, given);
    require(back[dim] < 0, "permute was given dimension {} twice", dim);
    back[dim] = static_cast<int>(forth.size());
    forth.push_back(dim);
    extents.push_back(x.shape()[dim]);
  }
  if (std::ranges::is_sorted(forth)) return x;
  Tensor y = x.context().empty(Shape(extents), x.dtype());
  kernels::permute(x.context().backend(), y, value_of(x), forth);
  return record(std::move(y), {x},
                [back](const Gradients& d) { kernels::permute(d.backend, d.of(0), d.of_output, back); });
}

Variable slice(const Variable& x, int64_t first, int64_t count, int dim) {
  dim = resolve_dim("slice", x, dim);
  require(first >= 0 && count >= 0 && count <= x.shape()[dim] - first,
          "slice cannot take {} entries from {} on, out of dimension {} of shape {}", count, first, dim, x.shape());
  Tensor y = dim == 0 ? value_of(x).slice(first, count) : x.context().empty(x.shape().with(dim, count), x.dtype());
  if (dim > 0) copy_entries(x.context().backend(), y, 0, value_of(x), first, count, dim);
  return record(std::move(y), {x}, [first, count, dim](const Gradients& d) {
    const kernels::Output whole = d.of(0);
    const bool gaps = whole.write == kernels::Write::kOverwrite && count < whole.tensor.shape()[dim];
    if (gaps) kernels::zero(d.backend, whole.tensor);
    copy_entries(d.backend, whole, first, d.of_output, 0, count, dim);
  });
}

Variable concatenate(const std::vector<Variable>& parts, int dim) {
  require(!parts.empty(), "concatenate needs at least one variable");
  const Variable& head = parts.front();
  dim = resolve_dim("concatenate", head, dim);
  std::vector<int64_t> starts{0};  // Where each part starts, and then where the last one ends.
  for (const Variable& part : parts) {
    require(part.shape().dims() == head.shape().dims() && part.shape().with(dim, 0) == head.shape().with(dim, 0) &&
                part.dtype() == head.dtype(),
            "concatenate cannot join {} of {} and {} of {}. They may differ in dimension {} alone", head.shape(),
            head.dtype(), part.shape(), part.dtype(), dim);
    starts.push_back(starts.back() + part.shape()[dim]);
  }
  Tensor y = head.context().empty(head.shape().with(dim, starts.back()), head.dtype());
  for (size_t i = 0; i < parts.size(); ++i) {
    copy_entries(head.context().backend(), y, starts[i], value_of(parts[i]), 0, starts[i + 1] - starts[i], dim);
  }
  return record(std::move(y), list_inputs(parts), [starts, dim](const Gradients& d) {
    for (int i = 0; i + 1 < std::ssize(starts); ++i) {
      const int64_t count = starts[i + 1] - starts[i];
      if (dim == 0) {
        d.give(i, d.of_output.slice(starts[i], count));
      } else if (d.wanted(i)) {
        copy_entries(d.backend, d.of(i), 0, d.of_output, starts[i], count, dim);
      }
    }
  });
}

}  // namespace fsdp::nn
