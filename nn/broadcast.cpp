#include "nn/broadcast.h"

#include <algorithm>

#include "kernels/axis/axis.h"
#include "runtime/check.h"

namespace fsdp::nn {
namespace {

/// Counts dimensions from the end, and gives 1 for those that the shape lacks.
int64_t extent_from_end(const Shape& shape, int back) { return back <= shape.dims() ? shape[-back] : 1; }

}  // namespace

std::optional<Shape> broadcast(const Shape& a, const Shape& b) {
  if (a == b) return a;
  Shape both = a.dims() >= b.dims() ? a : b;
  for (int back = 1; back <= both.dims(); ++back) {
    const int64_t left = extent_from_end(a, back);
    const int64_t right = extent_from_end(b, back);
    if (left != right && left != 1 && right != 1) return std::nullopt;
    both = both.with(-back, left == 1 ? right : left);
  }
  return both;
}

int resolve_dim(std::string_view operation, const Variable& x, int dim) {
  require(x.defined(), "{} was given an undefined variable", operation);
  const int dims = x.shape().dims();
  require(dim >= -dims && dim < dims, "{} cannot find dimension {} in shape {}", operation, dim, x.shape());
  return dim < 0 ? dim + dims : dim;
}

void sum_into(Context& context, const kernels::Output& to, Tensor x, float divisor) {
  // Each run of summed dimensions is one pass, over the middle of [before, run, after].
  const Shape from = x.shape();
  const Shape& target = to.tensor.shape();
  std::vector<Shape> passes;
  int64_t after = 1;
  for (int back = 1; back <= from.dims();) {
    int64_t run = 1;
    for (; back <= from.dims() && extent_from_end(target, back) == 1; ++back) run *= from[-back];
    int64_t before = 1;
    for (int rest = back; rest <= from.dims(); ++rest) before *= from[-rest];
    if (run != 1) passes.push_back({before, run, after});
    if (back <= from.dims()) after *= from[-back++];
  }
  if (passes.empty()) return kernels::scale(context.backend(), to, x, 1 / divisor);
  for (const Shape& pass : std::span(passes).first(passes.size() - 1)) {
    const Tensor sums = context.empty(pass.with(1, 1), DType::kFloat32);
    kernels::sum_along(context.backend(), sums, x.reshape(pass), 1);
    x = sums;
  }
  kernels::sum_along(context.backend(), to, x.reshape(passes.back()), 1, divisor);
}

}  // namespace fsdp::nn
