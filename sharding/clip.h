// The norm of all gradients on all ranks, as if they were one vector. It is summed exactly, so every rank gets the same
// bits, and so does any other number of ranks. These calls are collective, and do not wait for the device
// unless it is the host that updates shards.
#pragma once

#include "sharding/engine.h"

namespace fsdp {

/// The result of measuring gradients: two fp32 scalars.
struct Clipping {
  /// The global norm, on the device.
  Tensor norm;
  /// The factor that unscales the gradients and brings their norm within the limit, or NaN if the norm is not finite.
  /// It lies where Offloader::updater() can read it.
  Tensor factor;
};

/// Measures the gradients of a loss that was multiplied by `loss_scale`. The norm and `max_norm` are unscaled.
Clipping measure_gradients(Engine& engine, float max_norm, Norm kind = Norm::kTwo, float loss_scale = 1,
                           const ParameterFilter& only = {});

/// Clips and unscales the gradient shards, and returns their norm before clipping. Optimizer::step does the same
/// without this extra pass.
Tensor clip_grad_norm(Engine& engine, float max_norm, Norm kind = Norm::kTwo, float loss_scale = 1);

}  // namespace fsdp
