// Two optimizers that the library does not have. docs/extending.md explains them.
#pragma once

#include "fsdp/nn/math.h"
#include "fsdp/nn/update.h"

namespace example {

/// Lion moves each weight by the learning rate, against the sign of a blend of its gradient and its momentum.
struct Lion {
  static constexpr const char* kName = "Lion";
  static constexpr std::array kState{"exp_avg"};
  double lr = 1e-4, beta1 = 0.9, beta2 = 0.99, weight_decay = 0;

  void update(fsdp::nn::ParameterUpdate& p) const {
    fsdp::nn::Variable& momentum = p.state("exp_avg");
    const fsdp::nn::Variable direction = sign(beta1 * momentum + (1 - beta1) * p.grad);
    p.weight = (1 - lr * weight_decay) * p.weight - lr * direction;
    momentum = beta2 * momentum + (1 - beta2) * p.grad;
  }
};

/// Normalised SGD moves each parameter by a distance of the learning rate, so it needs the norm of a whole parameter.
struct NormalizedSgd {
  static constexpr const char* kName = "NormalizedSGD";
  static constexpr std::array kState{"momentum_buffer"};
  double lr = 0.1, momentum = 0.9;

  void update_matrix(fsdp::nn::ParameterUpdate& p) const {
    fsdp::nn::Variable& velocity = p.state("momentum_buffer");
    velocity = momentum * velocity + p.grad;
    p.weight = p.weight - lr * velocity * rsqrt(sum(square(velocity)) + 1e-12);
  }
};

}  // namespace example
