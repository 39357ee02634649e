#include "kernels/map/map.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "kernels/map/calls.h"
#include "kernels/operands.h"
#include "runtime/check.h"

namespace fsdp::kernels {
namespace {

using Strides = std::array<int64_t, Shape::kMaxDims>;

Strides dense_strides(const Shape& shape) {
  Strides strides{};
  int64_t stride = 1;
  for (int dim = shape.dims() - 1; dim >= 0; --dim) strides[dim] = std::exchange(stride, stride * shape[dim]);
  return strides;
}

/// The walk that takes a step of `strides[dim]` for each step along dimension `dim` of `shape`.
call::Walk make_walk(const Shape& shape, const Strides& strides) {
  call::Walk walk{.dims = 0};
  for (int dim = shape.dims() - 1; dim >= 0; --dim) {
    if (shape[dim] == 1) continue;
    if (const int last = walk.dims - 1; last >= 0 && strides[dim] == walk.strides[last] * walk.extents[last]) {
      walk.extents[last] *= shape[dim];
    } else {
      walk.extents[walk.dims] = shape[dim];
      walk.strides[walk.dims++] = strides[dim];
    }
  }
  return walk.dims > 0 ? walk : call::Walk();
}

/// Puts together one call of the map kernel, which visits each index of `shape`.
class MapBuilder {
 public:
  MapBuilder(std::string_view kernel, Executor on, const Shape& shape)
      : kernel_(kernel), use_(kernel, on), shape_(shape) {}

  /// The tensor from element `first` on, as `strides` arrange it.
  call::MapInput strided(Operands::Named operand, const Strides& strides, int64_t first = 0) const {
    auto* data = static_cast<const std::byte*>(use_.address(operand));
    const DType dtype = operand.tensor.dtype();
    require(is_compute_type(dtype) || dtype == DType::kInt32 || dtype == DType::kBool,
            "arithmetic takes fp32, bf16, fp16, int32 or bool, not {}", dtype);
    return {.x = {data != nullptr ? data + first * size_of(dtype) : nullptr, dtype},
            .walk = make_walk(shape_, strides)};
  }

  call::MapInput dense(Operands::Named operand) const { return strided(operand, dense_strides(shape_)); }

  call::MapInput broadcast(std::string_view name, const Term& term) const {
    if (!term.tensor.defined()) return {.number = static_cast<float>(term.number)};
    const Shape& own = term.tensor.shape();
    const Strides steps = dense_strides(own);
    const int missing = shape_.dims() - own.dims();
    Strides strides{};
    for (int dim = 0; dim < own.dims(); ++dim) {
      require(missing >= 0 && (own[dim] == 1 || own[dim] == shape_[missing + dim]),
              "{}: {} is {}, which does not broadcast to {}", kernel_, name, own, shape_);
      strides[missing + dim] = own[dim] == 1 ? 0 : steps[dim];
    }
    return strided({name, term.tensor}, strides);
  }

  /// An int32 term, disguised as fp32 so that the kernel leaves its bits alone.
  call::MapInput bits(std::string_view name, const Term& term) const {
    call::MapInput input = broadcast(name, term);
    input.x.dtype = DType::kFloat32;
    input.number = std::bit_cast<float>(static_cast<int32_t>(term.number));
    return input;
  }

  void launch(call::Formula formula, const call::MapInput& y, Write write, const call::MapInput& a,
              const call::MapInput& b = {}, const call::MapInput& c = {}) const {
    if (shape_.numel() == 0) return;
    const call::Out out{const_cast<void*>(y.x.data), y.x.dtype, write == Write::kAdd};
    use_.launch(call::Map{out, y.walk, a, b, c, shape_.numel(), formula});
  }

  void copy(call::MapInput y, Write write, call::MapInput x) const {
    check_write(y.x.dtype, write);
    if (y.x.dtype == DType::kInt32 && x.x.dtype == DType::kInt32) y.x.dtype = x.x.dtype = DType::kFloat32;
    launch({Function::kIdentity}, y, write, x);
  }

  void check_write(DType dtype, Write write) const {
    require(write == Write::kOverwrite || is_compute_type(dtype), "{}: cannot add to an output of {}", kernel_, dtype);
  }

 private:
  std::string_view kernel_;
  Operands use_;
  Shape shape_;
};

}  // namespace

bool Term::is_int32() const {
  if (tensor.defined()) return tensor.dtype() == DType::kInt32;
  using Limits = std::numeric_limits<int32_t>;
  return number == std::trunc(number) && number >= Limits::min() && number <= Limits::max();
}

void map(Executor on, const Output& y, Function function, const Term& a, const Term& b, const Term& c) {
  const MapBuilder builder("map", on, y.tensor.shape());
  builder.check_write(y.tensor.dtype(), y.write);
  const bool ints = a.is_int32() && b.is_int32();
  const bool compares_ints = ints && is_comparison(function);
  const bool moves_ints =
      ints && y.tensor.dtype() == DType::kInt32 && (function == Function::kIdentity || function == Function::kWhere);
  const auto resolve = [&](std::string_view name, const Term& term, bool as_bits) {
    return as_bits ? builder.bits(name, term) : builder.broadcast(name, term);
  };
  call::MapInput out = builder.dense({"y", y.tensor});
  if (moves_ints) out.x.dtype = DType::kFloat32;
  using Kind = call::Formula::Kind;
  builder.launch({function, compares_ints ? Kind::kIntComparison : Kind::kValue}, out, y.write,
                 resolve("a", a, compares_ints || moves_ints), resolve("b", b, compares_ints || moves_ints),
                 builder.broadcast("c", c));
}

void map_backward(Executor on, const Output& gradient, Function function, Side side, const Tensor& dy, const Term& a,
                  const Term& b) {
  const MapBuilder builder("map_backward", on, gradient.tensor.shape());
  builder.check_write(gradient.tensor.dtype(), gradient.write);
  require(function != Function::kWhere, "map_backward: the gradients of kWhere are themselves maps of kWhere");
  using Kind = call::Formula::Kind;
  builder.launch({function, side == Side::kA ? Kind::kGradientOfA : Kind::kGradientOfB},
                 builder.dense({"gradient", gradient.tensor}), gradient.write, builder.broadcast("a", a),
                 builder.broadcast("b", b), builder.broadcast("dy", dy));
}

void permute(Executor on, const Output& y, const Tensor& x, std::span<const int> order) {
  const Shape& shape = y.tensor.shape();
  const Strides dense = dense_strides(x.shape());
  Strides strides{};
  bool fits = shape.dims() == x.shape().dims() && std::ssize(order) == shape.dims();
  for (int dim = 0; fits && dim < shape.dims(); ++dim) {
    fits = std::ranges::count(order, dim) == 1 && order[dim] >= 0 && x.shape()[order[dim]] == shape[dim];
    if (fits) strides[dim] = dense[order[dim]];
  }
  require(fits, "permute: the order does not turn x {} into y {}", x.shape(), shape);
  const MapBuilder builder("permute", on, shape);
  builder.copy(builder.dense({"y", y.tensor}), y.write, builder.strided({"x", x}, strides));
}

void copy_range(Executor on, const Output& y, int64_t y_first, const Tensor& x, int64_t x_first, int64_t count,
                int dim) {
  const Shape& to = y.tensor.shape();
  const Shape& from = x.shape();
  require(dim >= 0 && to.with(dim, 0) == from.with(dim, 0) && std::min({y_first, x_first, count}) >= 0 &&
              count <= to[dim] - y_first && count <= from[dim] - x_first,
          "copy_range: cannot copy {} entries of dimension {}, from entry {} of x {} to entry {} of y {}", count, dim,
          x_first, from, y_first, to);
  const MapBuilder builder("copy_range", on, from.with(dim, count));
  const auto range_of = [&](Operands::Named operand, int64_t first) {
    const Strides strides = dense_strides(operand.tensor.shape());
    return builder.strided(operand, strides, first * strides[dim]);
  };
  builder.copy(range_of({"y", y.tensor}, y_first), y.write, range_of({"x", x}, x_first));
}

}  // namespace fsdp::kernels
