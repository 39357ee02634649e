// Activations and their derivatives. scalar.h says how this file is included.

/// SiLU and both forms of GELU are x times a cumulative distribution function of x.
struct Cdf {
  Floats value;
  Floats slope;
};

/// The normal distribution, by formula 26.2.17 of Abramowitz and Stegun, which is within 7.5e-8 and whose one
/// exponential is also the density.
FSDP_LANE_FUNCTION Cdf normal_gate(Floats x) {
  const Floats density = exp(x * x * -0.5f) * 0.398942280f;
  const Floats t = 1.0f / fma(abs(x), 0.2316419f, 1.0f);
  const Floats series =
      fma(fma(fma(fma(1.330274429f, t, -1.821255978f), t, 1.781477937f), t, -0.356563782f), t, 0.319381530f);
  const Floats tail = density * t * series;
  return {select(x < 0.0f, tail, 1.0f - tail), density};
}

/// The logistic function, from the side on which it cancels nothing.
FSDP_LANE_FUNCTION Cdf logistic_gate(Floats x) {
  const Floats odds = exp(abs(x) * -1.0f);
  const Floats upper = 1.0f / (1.0f + odds);
  const Floats lower = odds * upper;
  return {select(x < 0.0f, lower, upper), lower * upper};
}

/// (1 + tanh(u)) / 2 with u = sqrt(2 / pi) * (x + 0.044715 x^3), which is the logistic function of 2u.
FSDP_LANE_FUNCTION Cdf tanh_gate(Floats x) {
  constexpr float kLinear = 1.595769122f;
  constexpr float kCubic = kLinear * 0.044715f;
  const Floats square = x * x;
  const Cdf gate = logistic_gate(x * fma(square, kCubic, kLinear));
  return {gate.value, gate.slope * fma(square, 3 * kCubic, kLinear)};
}

/// Give a constant for `activation`, or leave it the same for a whole loop.
FSDP_LANE_FUNCTION Floats activate(Activation activation, Floats x) {
  if (activation == Activation::kRelu) return select(x < 0.0f, 0.0f, x);
  return x * (activation == Activation::kGelu ? normal_gate(x) : tanh_gate(x)).value;
}

FSDP_LANE_FUNCTION Floats activate_backward(Activation activation, Floats dy, Floats x) {
  if (activation == Activation::kRelu) return select(x <= 0.0f, 0.0f, dy);
  const Cdf gate = activation == Activation::kGelu ? normal_gate(x) : tanh_gate(x);
  return dy * fma(x, gate.slope, gate.value);
}
