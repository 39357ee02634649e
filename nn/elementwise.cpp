// The constants, element-wise functions and masks of fsdp/nn/math.h.
#include <array>
#include <numeric>

#include "fsdp/nn/math.h"
#include "kernels/map/map.h"
#include "nn/broadcast.h"
#include "runtime/check.h"

namespace fsdp::nn {
namespace {

using kernels::Function;
using kernels::Term;

Term term_of(const Operand& x) { return x.is_number ? Term(x.number) : Term(value_of(x.variable)); }

bool is_floating(const Operand& x) { return !x.is_number && is_compute_type(x.variable.dtype()); }

/// What the operands of an element-wise operation agree on.
struct Elementwise {
  Elementwise(std::string_view name, const Operand& a, const Operand& b, const Variable& mask = {})
      : context(checked_context(name, a, b, mask)) {
    for (const Variable* each : {&a.variable, &b.variable, &mask}) {
      const std::optional<Shape> both = broadcast(shape, each->shape());
      require(both.has_value(),
              "{} cannot broadcast shapes {} and {}. Counted from the end, their extents must be equal or 1", name,
              shape, each->shape());
      shape = *both;
    }
    if (is_floating(a) && (!is_floating(b) || a.variable.dtype() == b.variable.dtype())) dtype = a.variable.dtype();
    if (is_floating(b) && !is_floating(a)) dtype = b.variable.dtype();
  }

  static Context& checked_context(std::string_view name, const Operand& a, const Operand& b, const Variable& mask) {
    require((a.is_number || a.variable.defined()) && (b.is_number || b.variable.defined()),
            "{} was given an undefined variable", name);
    return common_context(std::array{std::cref(a.variable), std::cref(b.variable), std::cref(mask)});
  }

  Tensor compute(DType result, Function function, const Term& a, const Term& b, const Term& c = {}) const {
    Tensor y = context.empty(shape, result);
    kernels::map(context.backend(), y, function, a, b, c);
    return y;
  }

  Context& context;
  Shape shape;
  DType dtype = DType::kFloat32;
};

/// Has `write` compute a gradient with the result's shape, and sends it to an input that may have been broadcast.
void send_gradient(const Gradients& d, int input, const std::function<void(const kernels::Output&)>& write) {
  if (!d.wanted(input)) return;
  const kernels::Output to = d.of(input);
  const Shape& shape = d.of_output.shape();
  if (to.tensor.numel() == shape.numel()) return write({to.tensor.reshape(shape), to.write});
  const Tensor whole = d.context.empty(shape, DType::kFloat32);
  write(whole);
  sum_into(d.context, to, whole);
}

/// Whether backward reads a, and whether it reads b. An operand that it does not read can be freed.
std::array<bool, 2> read_by_backward(Function function, const Operand& a, const Operand& b) {
  using enum Function;
  if (function == kSign || function == kFloor || function == kRound) return {false, false};
  if (function == kMultiply) return {b.variable.requires_grad(), a.variable.requires_grad()};
  return {function != kDivide || b.variable.requires_grad(), true};
}

enum class UnderAutocast : uint8_t { kKeepDType, kFloat32 };

Variable map_function(std::string_view name, Function function, const Operand& a, const Operand& b = 0,
                      UnderAutocast policy = UnderAutocast::kKeepDType) {
  const Elementwise op(name, a, b);
  const DType dtype = policy == UnderAutocast::kFloat32 ? precise_dtype(op.context, op.dtype) : op.dtype;
  const auto [reads_a, reads_b] = read_by_backward(function, a, b);
  auto backward = [function, left = reads_a ? term_of(a) : Term(),
                   right = reads_b ? term_of(b) : Term()](const Gradients& d) {
    for (const kernels::Side side : {kernels::Side::kA, kernels::Side::kB}) {
      send_gradient(d, static_cast<int>(side), [&](const kernels::Output& to) {
        kernels::map_backward(d.backend, to, function, side, d.of_output, left, right);
      });
    }
  };
  return record(op.compute(dtype, function, term_of(a), term_of(b)), {a.variable, b.variable}, std::move(backward));
}

Variable map_precisely(std::string_view name, Function function, const Operand& a, const Operand& b = 0) {
  return map_function(name, function, a, b, UnderAutocast::kFloat32);
}

/// A sum or a difference, whose gradients are the result's, and need no operand.
Variable add_or_subtract(std::string_view name, Function function, const Operand& a, const Operand& b) {
  const Elementwise op(name, a, b);
  return record(op.compute(op.dtype, function, term_of(a), term_of(b)), {a.variable, b.variable},
                [sign = function == Function::kAdd ? 1.0F : -1.0F](const Gradients& d) {
                  if (d.wanted(0)) sum_into(d.context, d.of(0), d.of_output);
                  if (d.wanted(1)) sum_into(d.context, d.of(1), d.of_output, sign);
                });
}

/// A residual connection or a bias: b's shape is the end of a's. It has kernels of its own, and copies no gradient.
Variable add_rows(const Variable& a, const Variable& b) {
  if (a.dtype() != b.dtype()) {
    const Variable first = cast(a, DType::kFloat32);
    return add_rows(first, cast(b, DType::kFloat32));
  }
  Tensor y = a.context().empty(a.shape(), a.dtype());
  kernels::add(a.context().backend(), y, value_of(a), value_of(b));
  return record(std::move(y), {a, b}, [repeated = a.shape() != b.shape()](const Gradients& d) {
    if (!repeated) {
      d.give(1, d.of_output);
    } else if (d.wanted(1)) {
      kernels::sum_rows(d.backend, d.of(1), d.of_output);
    }
    d.give(0, d.of_output);
  });
}

/// y = x * factor, in `dtype`. Both dtypes are floating.
Variable scaled(const Variable& x, float factor, DType dtype) {
  Tensor y = x.context().empty(x.shape(), dtype);
  kernels::scale(x.context().backend(), y, value_of(x), factor);
  return record(std::move(y), {x},
                [factor](const Gradients& d) { kernels::scale(d.backend, d.of(0), d.of_output, factor); });
}

/// A result that has no gradient.
Variable map_to_constant(std::string_view name, DType dtype, Function function, const Operand& a,
                         const Operand& b = 0) {
  const Elementwise op(name, a, b);
  return make_variable(op.context, op.compute(dtype, function, term_of(a), term_of(b)));
}

Variable checked_mask(std::string_view name, const Variable& mask) {
  require(mask.defined() && mask.dtype() == DType::kBool,
          "{} needs a mask of bool, but got {}. Make one by a comparison, such as ne(x, 0)", name,
          mask.defined() ? to_string(mask.dtype()) : "an undefined variable");
  return mask;
}

}  // namespace

Variable full(Context& context, const Shape& shape, double value, DType dtype) {
  Tensor y = context.empty(shape, dtype);
  kernels::map(context.backend(), y, Function::kIdentity, value);
  return make_variable(context, std::move(y));
}

Variable arange(Context& context, int32_t count) {
  require(count >= 0, "arange needs a count of at least 0, not {}", count);
  std::vector<int32_t> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return {context, numbers, {count}};
}

Variable detach(const Variable& x) { return make_variable(x.context(), value_of(x)); }

Variable clone(const Variable& x) {
  return record(value_of(map_to_constant("clone", x.dtype(), Function::kIdentity, x)), {x},
                [](const Gradients& d) { d.give(0, d.of_output); });
}

Variable cast(const Variable& x, DType dtype) {
  if (x.dtype() == dtype) return x;
  if (is_compute_type(x.dtype()) && is_compute_type(dtype)) return scaled(x, 1, dtype);
  return map_to_constant("cast", dtype, Function::kIdentity, x);
}

Variable operator+(const Operand& a, const Operand& b) {
  const auto whole = a.variable.shape().extents();
  const auto end = b.variable.shape().extents();
  const bool rows = a.variable.defined() && b.variable.defined() && is_floating(a) && is_floating(b) &&
                    end.size() <= whole.size() && std::ranges::equal(whole.last(end.size()), end);
  return rows ? add_rows(a.variable, b.variable) : add_or_subtract("+", Function::kAdd, a, b);
}

Variable operator-(const Operand& a, const Operand& b) { return add_or_subtract("-", Function::kSubtract, a, b); }

Variable operator*(const Operand& a, const Operand& b) {
  if (a.is_number && !b.is_number) return b * a;
  if (b.is_number && is_floating(a)) return scaled(a.variable, static_cast<float>(b.number), a.variable.dtype());
  return map_function("*", Function::kMultiply, a, b);
}

Variable operator/(const Operand& a, const Operand& b) { return map_function("/", Function::kDivide, a, b); }

Variable operator-(const Variable& x) { return x * -1; }

Variable pow(const Operand& base, const Operand& exponent) {
  // The general power is several times slower than these.
  if (exponent.is_number && exponent.number == 2) return map_precisely("pow", Function::kSquare, base);
  if (exponent.is_number && exponent.number == 0.5) return map_precisely("pow", Function::kSqrt, base);
  if (exponent.is_number && exponent.number == -0.5) return map_precisely("pow", Function::kRsqrt, base);
  return map_precisely("pow", Function::kPower, base, exponent);
}

Variable maximum(const Operand& a, const Operand& b) { return map_function("maximum", Function::kMaximum, a, b); }
Variable minimum(const Operand& a, const Operand& b) { return map_function("minimum", Function::kMinimum, a, b); }

Variable clamp(const Variable& x, const Operand& low, const Operand& high) {
  return clamp_max(clamp_min(x, low), high);
}
Variable clamp_min(const Variable& x, const Operand& low) { return where(x < low, low, x); }
Variable clamp_max(const Variable& x, const Operand& high) { return where(x > high, high, x); }

Variable abs(const Variable& x) { return map_function("abs", Function::kAbs, x); }
Variable square(const Variable& x) { return map_precisely("square", Function::kSquare, x); }
Variable sqrt(const Variable& x) { return map_function("sqrt", Function::kSqrt, x); }
Variable rsqrt(const Variable& x) { return map_precisely("rsqrt", Function::kRsqrt, x); }
Variable exp(const Variable& x) { return map_precisely("exp", Function::kExp, x); }
Variable expm1(const Variable& x) { return map_precisely("expm1", Function::kExpm1, x); }
Variable log(const Variable& x) { return map_precisely("log", Function::kLog, x); }
Variable log1p(const Variable& x) { return map_precisely("log1p", Function::kLog1p, x); }
Variable sin(const Variable& x) { return map_function("sin", Function::kSin, x); }
Variable cos(const Variable& x) { return map_function("cos", Function::kCos, x); }
Variable tanh(const Variable& x) { return map_function("tanh", Function::kTanh, x); }
Variable sigmoid(const Variable& x) { return map_function("sigmoid", Function::kSigmoid, x); }
Variable log_sigmoid(const Variable& x) { return map_precisely("log_sigmoid", Function::kLogSigmoid, x); }
Variable silu(const Variable& x) { return map_function("silu", Function::kSilu, x); }
Variable softplus(const Variable& x) { return map_precisely("softplus", Function::kSoftplus, x); }
Variable sign(const Variable& x) { return map_function("sign", Function::kSign, x); }
Variable floor(const Variable& x) { return map_function("floor", Function::kFloor, x); }
Variable round(const Variable& x) { return map_function("round", Function::kRound, x); }

Variable operator<(const Operand& a, const Operand& b) {
  return map_to_constant("a comparison", DType::kBool, Function::kLess, a, b);
}

Variable operator<=(const Operand& a, const Operand& b) {
  return map_to_constant("a comparison", DType::kBool, Function::kLessEqual, a, b);
}

Variable eq(const Operand& a, const Operand& b) { return map_to_constant("eq", DType::kBool, Function::kEqual, a, b); }

Variable ne(const Operand& a, const Operand& b) {
  return map_to_constant("ne", DType::kBool, Function::kNotEqual, a, b);
}

Variable operator&(const Variable& a, const Variable& b) {
  return map_to_constant("&", DType::kBool, Function::kMinimum, checked_mask("&", a), checked_mask("&", b));
}

Variable operator|(const Variable& a, const Variable& b) {
  return map_to_constant("|", DType::kBool, Function::kMaximum, checked_mask("|", a), checked_mask("|", b));
}

Variable operator~(const Variable& mask) { return eq(checked_mask("~", mask), 0); }

Variable where(const Variable& mask, const Operand& a, const Operand& b) {
  const Elementwise op("where", a, b, checked_mask("where", mask));
  const Term left = term_of(a);
  const Term right = term_of(b);
  const bool ints = left.is_int32() && right.is_int32() && !(a.is_number && b.is_number);
  Tensor y = op.compute(ints ? DType::kInt32 : op.dtype, Function::kWhere, left, right, value_of(mask));
  return record(std::move(y), {a.variable, b.variable, mask}, [chosen = value_of(mask)](const Gradients& d) {
    send_gradient(d, 0,
                  [&](const auto& to) { kernels::map(d.backend, to, Function::kWhere, d.of_output, 0.0, chosen); });
    send_gradient(d, 1,
                  [&](const auto& to) { kernels::map(d.backend, to, Function::kWhere, 0.0, d.of_output, chosen); });
  });
}

}  // namespace fsdp::nn
