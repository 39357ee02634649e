#pragma once

#include "tensors.h"

namespace fsdp::libtorch::detail {

/// The tensors of a batch norm beside its input. Each may be undefined.
struct NormTensors {
  Tensor weight, bias, running_mean, running_var;
};

/// SyncBN in training: normalises with the statistics of all ranks' batches, which may differ in size or be empty. It
/// makes one collective in forward and one in backward. The gradients of weight and bias are this rank's.
Tensor synchronized_batch_norm(Unit& unit, const Tensor& input, const NormTensors& norm, double momentum,
                               double epsilon);

}  // namespace fsdp::libtorch::detail
