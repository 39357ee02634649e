#include "kernels/batch_norm/batch_norm.h"
#include "kernels/elementwise/elementwise.h"
#include "kernels/selftest/bench.h"

namespace fsdp::selftest {
namespace {

constexpr float kEpsilon = 1e-5F;

Operation batch_statistics(Bench& b) {
  const Tensor x = b.random(images(b));
  const Tensor moments = b.floats({k::moments_numel(channels(b))});
  const Tensor statistics = b.floats({k::statistics_numel(channels(b))});
  const k::RunningStatistics running{b.random({channels(b)}), b.zeros({channels(b)})};
  const auto enqueue = [=, &b] {
    k::channel_moments(b.backend, moments, x);
    k::merge_moments(b.backend, statistics, running, moments, kEpsilon);
  };
  return {enqueue, {statistics, running.mean, running.variance}, {x}};
}

Operation batch_norm(Bench& b) {
  const Operation measured = done(batch_statistics(b));
  const std::vector<Tensor> in{measured.inputs[0], measured.outputs[0], b.random({channels(b)}),
                               b.random({channels(b)})};
  const Tensor y = b.zeros(images(b));
  return {[=, &b] { k::batch_norm(b.backend, y, in[0], in[1], in[2], in[3]); }, {y}, in};
}

Operation batch_norm_backward(Bench& b) {
  const Operation measured = done(batch_statistics(b));
  const Tensor x = measured.inputs[0];
  const Tensor statistics = measured.outputs[0];
  const Tensor weight = b.random({channels(b)});
  const Tensor dy = b.random(images(b));
  const Tensor sums = b.floats({2, channels(b)});
  const Tensor dx = b.zeros(images(b));
  const auto enqueue = [=, &b] {
    k::batch_norm_sums(b.backend, sums, dy, x, statistics);
    k::batch_norm_backward(b.backend, dx, dy, statistics, weight, x, sums);
  };
  return {enqueue, {dx, sums}, {dy, x}};
}

Operation frozen_batch_norm_backward(Bench& b) {
  const Tensor weight = b.random({channels(b)});
  const Tensor variance = b.zeros({channels(b)});
  k::fill(b.backend, variance, 3);
  const Tensor statistics = b.floats({k::statistics_numel(channels(b))});
  const Tensor dy = b.random(images(b));
  const Tensor dx = b.zeros(images(b));
  const auto enqueue = [=, &b] {
    k::fixed_statistics(b.backend, statistics, weight, variance, kEpsilon);
    k::batch_norm_backward(b.backend, dx, dy, statistics, weight);
  };
  return {enqueue, {dx, statistics}, {dy}};
}

}  // namespace

std::vector<Check> batch_norm_checks() {
  return {{"batch statistics", batch_statistics},
          {"batch_norm", batch_norm},
          {"batch_norm backward", batch_norm_backward},
          {"batch_norm backward, frozen", frozen_batch_norm_backward}};
}

}  // namespace fsdp::selftest
