// A thread takes one channel through a run of tokens, with its weights and its last inputs in registers. So each input
// is read about once, and a warp reads neighbouring channels.
#include "kernels/causal_conv1d/workspace.h"
#include "kernels/cuda/pack.cuh"
#include "kernels/cuda/run.h"
#include "kernels/math/scalar.h"
#include "kernels/sum_rows/calls.h"

namespace fsdp::kernels::cuda {
namespace {

using call::kMostConv1dTaps;
using ByLag = Floats<kMostConv1dTaps>;

/// Makes every value one token older.
FSDP_DEVICE ByLag shift_in(float newest, const ByLag& values) {
  return generate<kMostConv1dTaps>([&](int lag) { return lag == 0 ? newest : values[lag - 1]; });
}

/// This thread's channel and tokens. The last block's spare threads get rows past the end.
template <class T>
struct ChannelRun {
  explicit FSDP_DEVICE ChannelRun(const call::CausalConv1dInputs& inputs)
      : in(inputs), taps(static_cast<int>(in.taps)) {
    const Place at = place_in_matrix(in.channels, 1);
    const int64_t runs_in_row = ceil_div(in.sequences.length, kConv1dRun);
    number = at.row;
    channel = at.column;
    row = number / runs_in_row;
    begin = number % runs_in_row * kConv1dRun;
    end = std::min(begin + kConv1dRun, in.sequences.length);
    weights = with_type(in.weight, [&](const auto* all) {
      return generate<kMostConv1dTaps>([&](int lag) { return lag < taps ? static_cast<float>(all[place(lag)]) : 0; });
    });
  }

  /// Returns where a tap lies in the weight.
  FSDP_DEVICE int64_t place(int lag) const { return (channel + 1) * taps - 1 - lag; }
  FSDP_DEVICE int64_t offset(int64_t index) const { return in.sequences.token(row, index) * in.channels + channel; }
  /// Returns where the history has the input that lies `lag` before the row's last.
  FSDP_DEVICE int64_t history_offset(int lag) const {
    return ((row + 1) * (taps - 1) - 1 - lag) * in.channels + channel;
  }

  /// Fills the window with the inputs before the run.
  FSDP_DEVICE void start(const T* history) {
    const int64_t earlier = in.sequences.position(row, begin);
    window = generate<kMostConv1dTaps>([&](int lag) -> float {
      if (lag + 1 >= taps) return 0;
      if (lag < earlier) return static_cast<float>(as<T>(in.x)[offset(begin - 1 - lag)]);
      return history != nullptr ? static_cast<float>(history[history_offset(lag)]) : 0;
    });
  }

  /// Moves the window on to a token, and returns that token's sum. `lags` of the taps meet its document.
  FSDP_DEVICE float advance(int64_t index, int lags) {
    window = shift_in(static_cast<float>(as<T>(in.x)[offset(index)]), window);
    float sum = 0;
    unroll<kMostConv1dTaps>([&](int lag) {
      if (lag < lags) sum = fmaf(weights[lag], window[lag], sum);
    });
    return sum;
  }

  FSDP_DEVICE int lags_at(int64_t index) const {
    return static_cast<int>(std::min<int64_t>(taps, in.sequences.position(row, index) + 1));
  }

  const call::CausalConv1dInputs& in;
  int taps;
  int64_t number, channel, row, begin, end;
  ByLag weights, window;
};

template <class T>
FSDP_KERNEL causal_conv1d(call::CausalConv1d c) {
  ChannelRun<T> own(c.in);
  if (own.row >= c.in.sequences.batch) return;
  const bool carried = c.history.data != nullptr;
  own.start(as<T>(c.history));
#pragma unroll 1
  for (int64_t index = own.begin; index < own.end; ++index) {
    const float sum = own.advance(index, carried ? own.taps : own.lags_at(index));
    as<T>(c.y)[own.offset(index)] = static_cast<T>(sum * math::logistic_gate(sum).value);
  }
  if (!carried || own.end < c.in.sequences.length) return;
  unroll<kMostConv1dTaps>([&](int lag) {
    if (lag + 1 < own.taps) as<T>(c.next_history)[own.history_offset(lag)] = static_cast<T>(own.window[lag]);
  });
}

/// An input's gradient is complete once the window has left it, so a thread goes on a little past its run.
template <class T>
FSDP_KERNEL causal_conv1d_backward(call::CausalConv1dBackward c, float* run_sums) {
  constexpr int kOldest = kMostConv1dTaps - 1;
  ChannelRun<T> own(c.in);
  if (own.row >= c.in.sequences.batch) return;
  own.start(nullptr);
  const int64_t reach = std::min(own.end + own.taps - 1, c.in.sequences.length);
  ByLag dweights{}, dwindow{};
#pragma unroll 1
  for (int64_t index = own.begin; index < own.end + kOldest; ++index) {
    dwindow = shift_in(0, dwindow);
    if (index < reach) {
      const int lags = own.lags_at(index);
      const float sum = own.advance(index, lags);
      const math::Cdf gate = math::logistic_gate(sum);
      const float dsum = static_cast<float>(as<T>(c.dy)[own.offset(index)]) * fmaf(sum, gate.slope, gate.value);
      unroll<kMostConv1dTaps>([&](int lag) {
        if (lag < lags) dwindow[lag] = fmaf(dsum, own.weights[lag], dwindow[lag]);
        if (lag < lags && index < own.end) dweights[lag] = fmaf(dsum, own.window[lag], dweights[lag]);
      });
    }
    if (c.dx.data == nullptr || index - kOldest < own.begin) continue;
    T& dx = as<T>(c.dx)[own.offset(index - kOldest)];
    dx = static_cast<T>(c.dx.add ? static_cast<float>(dx) + dwindow[kOldest] : dwindow[kOldest]);
  }
  unroll<kMostConv1dTaps>([&](int lag) {
    if (lag < own.taps) run_sums[own.number * c.in.channels * own.taps + own.place(lag)] = dweights[lag];
  });
}

}  // namespace

void run(const Queue& queue, const call::CausalConv1d& c) {
  launch_threads(FSDP_BY_TYPE(causal_conv1d)[c.in.x.dtype], conv1d_runs(c.in.sequences) * c.in.channels, queue, c);
}

void run(const Queue& queue, const call::CausalConv1dBackward& c) {
  const int64_t runs = conv1d_runs(c.in.sequences), weights = c.in.channels * c.in.taps;
  const Block run_sums = queue.scratch(runs * weights * kFloatBytes);
  launch_threads(FSDP_BY_TYPE(causal_conv1d_backward)[c.in.x.dtype], runs * c.in.channels, queue, c,
                 reinterpret_cast<float*>(run_sums.data()));
  if (c.dweight.data != nullptr) queue.run(call::SumRows{c.dweight, {run_sums.data()}, runs, weights});
}

void load_causal_conv1d(KernelTable& table) {
  add_kernels(table, call::CausalConv1dCalls());
  preload(FSDP_BY_TYPE(causal_conv1d), FSDP_BY_TYPE(causal_conv1d_backward));
}

}  // namespace fsdp::kernels::cuda
