// Batch normalisation, in the stages between which ranks exchange their sums. Each column of x is one of C channels,
// and each row one value of it.
#pragma once

#include "kernels/operation.h"

namespace fsdp::kernels {

/// Moments are fp32: C means, C sums of squared deviations from them, and the exact count of rows, in two parts.
constexpr int64_t moments_numel(int64_t channels) { return 2 * channels + 2; }
/// Statistics are fp32: C means, C inverse deviations, and the weight that one row had in them, which is 1 / count.
/// That is 0 if there were no rows, or if they do not come from the batch.
constexpr int64_t statistics_numel(int64_t channels) { return 2 * channels + 1; }

/// However large a mean is beside its deviation, nothing cancels, and a constant channel's mean is exact.
void channel_moments(Executor on, const Tensor& moments, const Tensor& x);

/// Each of these is optional. The mean and the variance share any floating dtype, and the count is an int64 scalar.
struct RunningStatistics {
  Tensor mean, variance, batches;
  float momentum = 0.1F;
};
/// Merges the rows of `moments`, one for each rank, in order. If they count two values or more, the running mean and
/// variance move towards their mean and unbiased variance. `batches` always advances.
void merge_moments(Executor on, const Tensor& statistics, const RunningStatistics& running, const Tensor& moments,
                   float epsilon);
/// Writes the statistics of a given mean and variance.
void fixed_statistics(Executor on, const Tensor& statistics, const Tensor& mean, const Tensor& variance, float epsilon);

/// y = (x - mean) * inverse deviation * weight + bias. Weight and bias may have another dtype than x.
void batch_norm(Executor on, const Tensor& y, const Tensor& x, const Tensor& statistics, const Tensor& weight,
                const Tensor& bias);
/// `sums` is fp32, [2, C], and gets these rows' gradients of the bias and of the weight.
void batch_norm_sums(Executor on, const Tensor& sums, const Tensor& dy, const Tensor& x, const Tensor& statistics);
/// `sums` are over all the rows that made the statistics. Fixed statistics need neither them nor x.
void batch_norm_backward(Executor on, const Output& dx, const Tensor& dy, const Tensor& statistics,
                         const Tensor& weight, const Tensor& x = {}, const Tensor& sums = {});

}  // namespace fsdp::kernels
