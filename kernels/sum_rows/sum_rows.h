#pragma once

#include "kernels/operation.h"

namespace fsdp::kernels {

/// Sums x over the dimensions that come before y's shape: the gradient of a bias.
void sum_rows(Executor on, const Output& y, const Tensor& x);

}  // namespace fsdp::kernels
