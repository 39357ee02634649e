// Gated linear units: SwiGLU, GeGLU and the original.
#pragma once

#include "kernels/operation.h"

namespace fsdp::kernels {

/// The two factors of a gated linear unit, or their gradients. Without `up`, `gate` holds both: the first half of each
/// of its rows is the gate.
struct GateAndUp {
  Tensor gate, up;
};

/// y = function(gate) * up.
void glu(Executor on, const Tensor& y, const GateAndUp& x, Gate function);
/// `dx` has the form of `x`, and is overwritten.
void glu_backward(Executor on, const GateAndUp& dx, const Tensor& dy, const GateAndUp& x, Gate function);

}  // namespace fsdp::kernels
