#include "kernels/batch_norm/batch_norm.h"

#include "kernels/batch_norm/calls.h"
#include "kernels/operands.h"
#include "runtime/check.h"

namespace fsdp::kernels {
namespace {

const float* statistics_for(const Operands& use, const Tensor& statistics, const Tensor& rows) {
  return use.array<float>({"statistics", statistics}, statistics_numel(rows.shape().columns()));
}

}  // namespace

void channel_moments(Executor on, const Tensor& moments, const Tensor& x) {
  const Operands use("channel_moments", on);
  const int64_t channels = x.shape().columns();
  require(channels > 0, "channel_moments: x is {}, which has no channels", x.shape());
  const call::ChannelMoments arguments{use.array<float>({"moments", moments}, moments_numel(channels)),
                                       use.in({"x", x}), x.shape().rows(), channels};
  if (x.numel() == 0) return use.clear({arguments.moments}, moments.numel());
  use.launch(arguments);
}

void merge_moments(Executor on, const Tensor& statistics, const RunningStatistics& running, const Tensor& moments,
                   float epsilon) {
  const Operands use("merge_moments", on);
  const int64_t channels = statistics.numel() / 2;
  use.check_fit(channels > 0 && moments.shape().columns() == moments_numel(channels), {"moments", moments},
                {"statistics", statistics}, "they must be for the same channels");
  call::MergeMoments arguments{.statistics = use.array<float>({"statistics", statistics}, statistics_numel(channels)),
                               .moments = use.array<float>({"moments", moments}, moments.numel()),
                               .ranks = moments.shape().rows(),
                               .channels = channels,
                               .momentum = running.momentum,
                               .epsilon = epsilon};
  if (running.mean.defined() || running.variance.defined()) {
    arguments.running_mean = use.out({"running.mean", running.mean});
    arguments.running_variance = use.out({"running.variance", running.variance}, running.mean.dtype());
    use.check_same_numel({"running.variance", running.variance}, {"running.mean", running.mean});
    use.check_fit(running.mean.numel() == channels, {"running.mean", running.mean}, {"statistics", statistics},
                  "they must be for the same channels");
  }
  if (running.batches.defined()) arguments.batches = use.array<int64_t>({"running.batches", running.batches}, 1);
  use.launch(arguments);
}

void fixed_statistics(Executor on, const Tensor& statistics, const Tensor& mean, const Tensor& variance,
                      float epsilon) {
  const Operands use("fixed_statistics", on);
  use.check_same_numel({"variance", variance}, {"mean", mean});
  require(mean.numel() > 0, "fixed_statistics: mean is {}, which has no channels", mean.shape());
  use.launch(call::FixedStatistics{use.array<float>({"statistics", statistics}, statistics_numel(mean.numel())),
                                   use.in({"mean", mean}), use.in({"variance", variance}, mean.dtype()), mean.numel(),
                                   epsilon});
}

void batch_norm(Executor on, const Tensor& y, const Tensor& x, const Tensor& statistics, const Tensor& weight,
                const Tensor& bias) {
  const Operands use("batch_norm", on);
  use.check_same_shape({"y", y}, {"x", x});
  use.check_row({"weight", weight}, {"x", x});
  use.check_row({"bias", bias}, {"x", x});
  const call::BatchNorm arguments{.y = use.out({"y", y}, x.dtype()),
                                  .x = use.in({"x", x}),
                                  .weight = use.in({"weight", weight}),
                                  .bias = use.in({"bias", bias}, weight.dtype()),
                                  .statistics = statistics_for(use, statistics, x),
                                  .rows = x.shape().rows(),
                                  .channels = x.shape().columns()};
  if (x.numel() > 0) use.launch(arguments);
}

void batch_norm_sums(Executor on, const Tensor& sums, const Tensor& dy, const Tensor& x, const Tensor& statistics) {
  const Operands use("batch_norm_sums", on);
  use.check_same_shape({"dy", dy}, {"x", x});
  const call::BatchNormSums arguments{.sums = use.array<float>({"sums", sums}, 2 * x.shape().columns()),
                                      .dy = use.in({"dy", dy}, x.dtype()),
                                      .x = use.in({"x", x}),
                                      .statistics = statistics_for(use, statistics, x),
                                      .rows = x.shape().rows(),
                                      .channels = x.shape().columns()};
  if (x.numel() == 0) return use.clear({arguments.sums}, sums.numel());
  use.launch(arguments);
}

void batch_norm_backward(Executor on, const Output& dx, const Tensor& dy, const Tensor& statistics,
                         const Tensor& weight, const Tensor& x, const Tensor& sums) {
  const Operands use("batch_norm_backward", on);
  use.check_same_shape({"dx", dx.tensor}, {"dy", dy});
  use.check_row({"weight", weight}, {"dy", dy});
  call::BatchNormBackward arguments{.dx = use.out({"dx", dx.tensor}, dy.dtype(), dx.write),
                                    .dy = use.in({"dy", dy}),
                                    .weight = use.in({"weight", weight}),
                                    .statistics = statistics_for(use, statistics, dy),
                                    .rows = dy.shape().rows(),
                                    .channels = dy.shape().columns()};
  if (x.defined() || sums.defined()) {
    arguments.x = use.in({"x", x}, dy.dtype());
    arguments.sums = use.array<float>({"sums", sums}, 2 * arguments.channels);
    use.check_same_shape({"x", x}, {"dy", dy});
  }
  if (dy.numel() > 0) use.launch(arguments);
}

}  // namespace fsdp::kernels
