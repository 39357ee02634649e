// Probabilities as logarithms.
#include <cfloat>

#include "kernels/cuda/columns.cuh"
#include "kernels/cuda/rows.cuh"
#include "kernels/distributions/calls.h"

namespace fsdp::kernels::cuda {
namespace {

FSDP_KERNEL log_softmax(call::LogSoftmax c) {
  const int64_t row = team_row();
  if (row >= c.rows) return;
  const RowShare<float> share(c.x + row * c.columns, c.columns);
  // Calls `body(column, logits)`, with minus infinity past the end.
  const auto for_each_logit = [&](auto body) {
    const auto shift_and_scale = [&](int64_t column, const Pack<float>& x) {
      const int64_t left = c.columns - column;
      const Pack<float> shift = c.shift != nullptr ? load(c.shift + column, left) : Pack<float>{};
      body(column, generate<kFloatWidth>([&](int i) { return i < left ? x[i] * c.factor - shift[i] : -INFINITY; }));
    };
    for_each_pack(c.columns, shift_and_scale, share);
  };

  float peak = -INFINITY;
  for_each_logit(
      [&](int64_t, const Floats<kFloatWidth>& x) { unroll<kFloatWidth>([&](int i) { peak = fmaxf(peak, x[i]); }); });
  peak = team_reduce(peak, Max{});
  float sum = 0;
  for_each_logit(
      [&](int64_t, const Floats<kFloatWidth>& x) { unroll<kFloatWidth>([&](int i) { sum += expf(x[i] - peak); }); });
  const float log_sum = logf(team_reduce(sum, Sum{}));
  for_each_logit([&](int64_t column, const Floats<kFloatWidth>& x) {
    store(c.y + row * c.columns + column, c.columns - column,
          generate<kFloatWidth>([&](int i) { return x[i] - peak - log_sum; }));
  });
}

/// Sums of exponentials down a thread's columns, each relative to its largest exponent.
struct PartialExponentials {
  static FSDP_DEVICE Floats<kFloatWidth> all(float value) {
    return generate<kFloatWidth>([&](int) { return value; });
  }

  FSDP_DEVICE void merge(const PartialExponentials& other) {
    unroll<kFloatWidth>([&](int i) {
      const float highest = fmaxf(peak[i], other.peak[i]);
      sum[i] = fmaf(sum[i], expf(peak[i] - highest), other.sum[i] * expf(other.peak[i] - highest));
      peak[i] = highest;
    });
  }

  Floats<kFloatWidth> peak, sum;
};

/// Writes a row for each band.
FSDP_KERNEL log_sum_exp_columns(call::LogSumExpColumns c) {
  using Part = PartialExponentials;
  const int64_t column = first_column<float>();
  Part part{Part::all(-FLT_MAX), {}};  // Finite, so that subtracting it from -infinity gives no NaN.
  for_each_row<float>(
      c.rows, c.columns, [&](int64_t row, int64_t left) { return load(c.x + row * c.columns + column, left); },
      [&](int64_t, const Pack<float>& x) {
        part.merge({generate<kFloatWidth>([&](int i) { return x[i] * c.factor; }), Part::all(1)});
      });
  if (!merge_down_block(part)) return;
  store(c.y + blockIdx.y * c.columns + column, c.columns - column,
        generate<kFloatWidth>([&](int i) { return part.peak[i] + logf(part.sum[i]); }));
}

FSDP_KERNEL soft_cross_entropy(call::SoftCrossEntropy c) {
  const int64_t row = team_row();
  if (row >= c.rows) return;
  float sum = 0;
  const auto add = [&](int64_t, const Pack<float>& log_p, const Pack<float>& log_q) {
    unroll<kFloatWidth>([&](int i) { sum = fmaf(expf(log_q[i]), log_p[i], sum); });
  };
  for_each_pack(c.columns, add, RowShare<float>(c.log_p + row * c.columns, c.columns),
                RowShare<float>(c.log_q + row * c.columns, c.columns));
  sum = team_reduce(sum, Sum{});
  if (threadIdx.x == 0) c.losses[row] = -sum;
}

FSDP_KERNEL soft_cross_entropy_backward(call::SoftCrossEntropyBackward c) {
  const int64_t at = thread_index() * kFloatWidth;
  if (at >= c.numel) return;
  const Pack<float> log_p = load(c.log_p + at, c.numel - at);
  const Pack<float> log_q = load(c.log_q + at, c.numel - at);
  const float factor = c.factor * *c.dloss;
  const auto dx = [&](int i) { return (expf(log_p[i]) - expf(log_q[i])) * factor; };
  store(as<float>(c.dx) + at, c.numel - at, generate<kFloatWidth>(dx), c.dx.add);
}

}  // namespace

void run(const Queue& queue, const call::LogSoftmax& c) {
  launch_rows(log_softmax, c.rows, c.columns, DType::kFloat32, queue, c);
}

void run(const Queue& queue, const call::LogSumExpColumns& c) {
  const ColumnGrid threads(c.rows, c.columns, DType::kFloat32);
  if (threads.bands() == 1) return launch_columns(log_sum_exp_columns, threads, queue, c);
  const Block memory = queue.scratch(threads.bands() * c.columns * size_of(DType::kFloat32));
  auto* bands = reinterpret_cast<float*>(memory.data());
  launch_columns(log_sum_exp_columns, threads, queue, {bands, c.x, c.rows, c.columns, c.factor});
  launch_columns(log_sum_exp_columns, ColumnGrid::one_band(c.columns), queue,
                 {c.y, bands, threads.bands(), c.columns, 1});
}

void run(const Queue& queue, const call::SoftCrossEntropy& c) {
  launch_rows(soft_cross_entropy, c.rows, c.columns, DType::kFloat32, queue, c);
}

void run(const Queue& queue, const call::SoftCrossEntropyBackward& c) {
  launch_threads(soft_cross_entropy_backward, packs_in(c.numel), queue, c);
}

void load_distributions(KernelTable& table) {
  add_kernels(table, call::DistributionsCalls());
  preload(log_softmax, log_sum_exp_columns, soft_cross_entropy, soft_cross_entropy_backward);
}

}  // namespace fsdp::kernels::cuda
