// Optimizers: one pass that scales the gradient, updates fp32 weights and state, and casts.
#pragma once

#include "kernels/operation.h"

namespace fsdp::kernels {

struct Update {
  Tensor weight;
  Tensor grad;
  Tensor grad_factor;  // An optional fp32 scalar. If it is NaN, nothing is written.
  Tensor copy;         // Optional: gets the new weights in its own dtype.
};
/// `step` counts from 1.
void adamw_step(Executor on, const Update& update, const Tensor& mean, const Tensor& variance, const AdamW& rule,
                int64_t step);
/// `velocity` starts as zeros, and is left out when there is no momentum.
void sgd_step(Executor on, const Update& update, const Tensor& velocity, const Sgd& rule);

}  // namespace fsdp::kernels
