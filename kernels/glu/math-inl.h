// One element of a gated linear unit. kernels/math/scalar.h says how this file is included.
// Give a constant for `function`, or leave it the same for a whole loop.

FSDP_LANE_FUNCTION Cdf cdf_of(Gate function, Floats gate) {
  if (function == Gate::kGelu) return normal_gate(gate);
  return function == Gate::kGeluTanh ? tanh_gate(gate) : logistic_gate(gate);
}

FSDP_LANE_FUNCTION Floats glu(Gate function, Floats gate, Floats up) {
  const Floats cdf = cdf_of(function, gate).value;
  return (function == Gate::kSigmoid ? cdf : gate * cdf) * up;
}

struct GluGradients {
  Floats gate;
  Floats up;
};

FSDP_LANE_FUNCTION GluGradients glu_backward(Gate function, Floats dy, Floats gate, Floats up) {
  const Cdf cdf = cdf_of(function, gate);
  if (function == Gate::kSigmoid) return {dy * up * cdf.slope, dy * cdf.value};
  return {dy * up * fma(gate, cdf.slope, cdf.value), dy * gate * cdf.value};
}
