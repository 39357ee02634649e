// Sums of fp32 tensors. An exact total is an ExactSum, as an int64 tensor: ranks merge theirs by all-reduce.
#pragma once

#include "kernels/operation.h"

namespace fsdp::kernels {

/// Returns a total of zero, on the back end's device.
Tensor make_exact_total(Backend& backend);
/// Waits for the compute stream, and returns the total's value.
double read_exact_total(Backend& backend, const Tensor& total);
void add_exactly(Executor on, const Tensor& total, const Tensor& x);
/// Adds the squares or magnitudes of x, in blocks of kSumBlock. For Norm::kMax the total's first word holds the bits of
/// the largest magnitude instead, so ranks merge theirs by maximum.
void add_to_norm(Executor on, const Tensor& total, const Tensor& x, Norm kind = Norm::kTwo);
/// The scalar y is the exact sum of x, rounded.
void total(Executor on, const Tensor& y, const Tensor& x);
/// The scalar `norm` is the one that add_to_norm collected, divided by `loss_scale`. The scalar `factor` is
/// min(1, max_norm / (norm + 1e-6)) / loss_scale, or NaN if the norm is not finite. max_norm may be infinite.
void clip_factor(Executor on, const Tensor& norm, const Tensor& factor, const Tensor& total, float max_norm,
                 Norm kind = Norm::kTwo, float loss_scale = 1);

}  // namespace fsdp::kernels
