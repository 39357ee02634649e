#pragma once

#include "kernels/call.h"

namespace fsdp::kernels::call {

/// What both optimizers work on.
struct Update {
  float* weight;
  const float* grad;
  const float* grad_factor;  // Optional.
  Out copy;                  // Optional.
  int64_t numel;
};

/// With g = grad * grad_factor:
///   mean += (g - mean) * mean_rate;  variance = variance * variance_keep + g * g * variance_rate
///   weight = weight * weight_keep - step_size * mean / (sqrt(variance) * deviation_scale + epsilon)
struct AdamWStep {
  static constexpr const char* kName = "adamw_step";
  static constexpr Activity kActivity = Activity::kOptimizer;

  Update update;
  float* mean;
  float* variance;
  float mean_rate, variance_keep, variance_rate, weight_keep, step_size, deviation_scale, epsilon;
};

/// With g = grad * grad_factor + weight_decay * weight:
///   velocity = velocity * momentum + g;  weight -= lr * velocity (or g, where velocity is null)
struct SgdStep {
  static constexpr const char* kName = "sgd_step";
  static constexpr Activity kActivity = Activity::kOptimizer;

  Update update;
  float* velocity;
  float lr, momentum, weight_decay;
};

using OptimizersCalls = List<AdamWStep, SgdStep>;

}  // namespace fsdp::kernels::call
