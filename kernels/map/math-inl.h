// The map kernel's functions and their derivatives, for every fp32 argument, infinities and NaN included.
//
// kernels/math/scalar.h says how such a file is included. This one also needs full_sin, full_cos, full_pow, round_down,
// round_to_even and to_bits from the back end.

FSDP_LANE_FUNCTION Floats infinity() { return std::numeric_limits<float>::infinity(); }

FSDP_LANE_FUNCTION Floats if_equal(Floats a, Floats b, Floats equal, Floats otherwise) {
  return select(a <= b, select(b <= a, equal, otherwise), otherwise);
}

FSDP_LANE_FUNCTION Floats sign_of(Floats x) { return select(0.0f < x, 1.0f, select(x < 0.0f, -1.0f, 0.0f)); }

/// Outside the range of exp(), this squares the exponential of half of x.
FSDP_LANE_FUNCTION Floats full_exp(Floats x) {
  const Floats root = exp(select(abs(x) < 60.0f, x, select(100.0f < x, 50.0f, x * 0.5f)));
  return select(abs(x) < 60.0f, root, root * root);
}

/// Near zero, where subtracting 1 would cancel, this sums Taylor's series, whose next term is below 2e-8 of the result.
FSDP_LANE_FUNCTION Floats full_expm1(Floats x) {
  const Floats high = fma(fma(fma(fma(1.0f / 40320, x, 1.0f / 5040), x, 1.0f / 720), x, 1.0f / 120), x, 1.0f / 24);
  const Floats series = fma(x * x, fma(fma(high, x, 1.0f / 6), x, 0.5f), x);
  return select(abs(x) < 0.5f, series, full_exp(x) - 1.0f);
}

FSDP_LANE_FUNCTION Floats full_log(Floats x) {
  const Floats scaled = log(select(x < 0x1p-126f, x * 0x1p24f, x));  // Denormal numbers become normal.
  const Floats positive = select(x < infinity(), select(x < 0x1p-126f, scaled - 16.6355323f, scaled), x);
  return select(0.0f < x, positive, select(0.0f <= x, infinity() * -1.0f, std::numeric_limits<float>::quiet_NaN()));
}

/// The quotient undoes the rounding of 1 + x.
FSDP_LANE_FUNCTION Floats full_log1p(Floats x) {
  const Floats sum = x + 1.0f;
  return if_equal(sum, 1.0f, x, full_log(sum) * select(x < infinity(), x / (sum - 1.0f), 1.0f));
}

FSDP_LANE_FUNCTION Floats full_tanh(Floats x) {
  const Floats drop = full_expm1(abs(x) * -2.0f);
  return drop / (drop + 2.0f) * select(x < 0.0f, 1.0f, -1.0f);
}

/// Like logistic_gate, but it does not flush small results to zero, since a caller may take their logarithm.
FSDP_LANE_FUNCTION Cdf full_logistic(Floats x) {
  const Floats odds = full_exp(abs(x) * -1.0f);
  const Floats upper = 1.0f / (1.0f + odds);
  return {select(x < 0.0f, odds * upper, upper), odds * upper * upper};
}

FSDP_LANE_FUNCTION Floats full_softplus(Floats x) {
  return select(x < 0.0f, 0.0f, x) + full_log1p(full_exp(abs(x) * -1.0f));
}

/// A number with the sign of a - b, where a and b hold the bits of int32 values that fp32 may not tell apart.
FSDP_LANE_FUNCTION Floats int_difference(Floats a, Floats b) {
  const Words left = to_bits(a) ^ 0x80000000U;
  const Words right = to_bits(b) ^ 0x80000000U;
  return fma(to_floats(shift_right<8>(left)) - to_floats(shift_right<8>(right)), 256.0f,
             to_floats(left & 0xffU) - to_floats(right & 0xffU));
}

FSDP_LANE_FUNCTION Floats function_value(Function function, Floats a, Floats b, Floats c) {
  using enum Function;
  switch (function) {
    case kIdentity: return a;
    case kAbs: return abs(a);
    case kSquare: return a * a;
    case kSqrt: return sqrt(a);
    case kRsqrt: return 1.0f / sqrt(a);
    case kExp: return full_exp(a);
    case kExpm1: return full_expm1(a);
    case kLog: return full_log(a);
    case kLog1p: return full_log1p(a);
    case kSin: return full_sin(a);
    case kCos: return full_cos(a);
    case kTanh: return full_tanh(a);
    case kSigmoid: return full_logistic(a).value;
    case kLogSigmoid: return full_softplus(a * -1.0f) * -1.0f;
    case kSilu: return a * full_logistic(a).value;
    case kSoftplus: return full_softplus(a);
    case kSign: return sign_of(a);
    case kFloor: return round_down(a);
    case kRound: return round_to_even(a);
    case kAdd: return a + b;
    case kSubtract: return a - b;
    case kMultiply: return a * b;
    case kDivide: return a / b;
    case kPower: return full_pow(a, b);
    // Where neither comparison holds, an operand is NaN, and so is the sum.
    case kMaximum: return select(a < b, b, select(b <= a, a, a + b));
    case kMinimum: return select(b < a, b, select(a <= b, a, a + b));
    case kLess: return select(a < b, 1.0f, 0.0f);
    case kLessEqual: return select(a <= b, 1.0f, 0.0f);
    case kEqual: return if_equal(a, b, 1.0f, 0.0f);
    case kNotEqual: return if_equal(a, b, 0.0f, 1.0f);
    case kWhere: return if_equal(c, 0.0f, b, a);
  }
  return a;
}

/// The gradient of `winner` in a maximum of it and `loser`.
FSDP_LANE_FUNCTION Floats share_of_maximum(Floats winner, Floats loser, Floats dy) {
  return select(winner < loser, 0.0f, if_equal(winner, loser, dy * 0.5f, dy));
}

/// Where a derivative does not exist, this takes the value that PyTorch does.
FSDP_LANE_FUNCTION Floats function_gradient(Function function, bool of_a, Floats a, Floats b, Floats dy) {
  using enum Function;
  switch (function) {
    case kIdentity:
    case kAdd: return dy;
    case kAbs: return dy * sign_of(a);
    case kSquare: return dy * (a + a);
    case kSqrt: return dy / (sqrt(a) * 2.0f);
    case kRsqrt: return dy * -0.5f / sqrt(a) / a;
    case kExp:
    case kExpm1: return dy * full_exp(a);
    case kLog: return dy / a;
    case kLog1p: return dy / (a + 1.0f);
    case kSin: return dy * full_cos(a);
    case kCos: return dy * full_sin(a) * -1.0f;
    case kTanh: return dy * (full_logistic(a + a).slope * 4.0f);
    case kSigmoid: return dy * full_logistic(a).slope;
    case kLogSigmoid: return dy * full_logistic(a * -1.0f).value;
    case kSilu: {
      const Cdf gate = full_logistic(a);
      return dy * fma(a, gate.slope, gate.value);
    }
    case kSoftplus: return dy * full_logistic(a).value;
    case kSubtract: return of_a ? dy : dy * -1.0f;
    case kMultiply: return dy * (of_a ? b : a);
    case kDivide: return of_a ? dy / b : dy * (a / b / b) * -1.0f;
    case kPower: {
      const Floats power = full_pow(a, of_a ? b - 1.0f : b);
      if (of_a) return if_equal(b, 0.0f, 0.0f, dy * (b * power));
      const Floats gradient = dy * (power * full_log(a));
      return if_equal(a, 0.0f, select(0.0f <= b, 0.0f, gradient), gradient);
    }
    case kMaximum: return of_a ? share_of_maximum(a, b, dy) : share_of_maximum(b, a, dy);
    case kMinimum: return of_a ? share_of_maximum(b, a, dy) : share_of_maximum(a, b, dy);
    case kSign:
    case kFloor:
    case kRound:
    case kLess:
    case kLessEqual:
    case kEqual:
    case kNotEqual:
    case kWhere: break;
  }
  return 0.0f;
}

/// The formula is a branch and not a template parameter, which keeps this to one copy. It is the same for a whole call.
FSDP_LANE_FUNCTION Floats evaluate(call::Formula formula, Floats a, Floats b, Floats c) {
  using Kind = call::Formula::Kind;
  if (formula.kind == Kind::kGradientOfA || formula.kind == Kind::kGradientOfB) {
    return function_gradient(formula.function, formula.kind == Kind::kGradientOfA, a, b, c);
  }
  if (formula.kind == Kind::kIntComparison) {
    a = int_difference(a, b);
    b = 0.0f;
  }
  return function_value(formula.function, a, b, c);
}
