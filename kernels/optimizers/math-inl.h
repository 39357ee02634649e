// The update of one weight, as calls.h gives it. kernels/math/scalar.h says how this file is included.
// `grad` has been multiplied by its factor already. Each function updates the state and returns the new weight.

FSDP_LANE_FUNCTION Floats adamw(const call::AdamWStep& rule, Floats weight, Floats grad, Floats& mean,
                                Floats& variance) {
  mean = fma(grad - mean, rule.mean_rate, mean);
  variance = fma(grad * rule.variance_rate, grad, variance * rule.variance_keep);
  const Floats deviation = fma(sqrt(variance), rule.deviation_scale, rule.epsilon);
  return fma(mean / deviation, -rule.step_size, weight * rule.weight_keep);
}

/// Without momentum, give a velocity of zero and discard it.
FSDP_LANE_FUNCTION Floats sgd(const call::SgdStep& rule, Floats weight, Floats grad, Floats& velocity) {
  velocity = fma(velocity, rule.momentum, fma(weight, rule.weight_decay, grad));
  return fma(velocity, -rule.lr, weight);
}
