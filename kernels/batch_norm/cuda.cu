// Batch normalisation. A thread keeps its channels, so it reads their statistics once.
#include "kernels/batch_norm/calls.h"
#include "kernels/batch_norm/moments.h"
#include "kernels/cuda/columns.cuh"

namespace fsdp::kernels::cuda {
namespace {

/// The moments of some rows of a thread's channels. Means are distances from the first row of x, which fp32 resolves
/// however far from zero both are. The count only weighs, so it need not be exact.
template <int kCount>
struct PartialMoments {
  /// Merges as math::Moments does. For a single row, this is Welford's update.
  FSDP_DEVICE void merge(const PartialMoments& other) {
    if (other.count == 0) return;
    const float share = other.count / (count + other.count);
    const float weight = count * share;
    unroll<kCount>([&](int i) {
      const float gap = other.mean[i] - mean[i];
      squares[i] += fmaf(gap * weight, gap, other.squares[i]);
      mean[i] = fmaf(gap, share, mean[i]);
    });
    count += other.count;
  }

  float count;
  Floats<kCount> mean, squares;
};

/// Workspace, with a row or an element for each band.
struct BandMoments {
  float *means, *squares, *counts;
  int64_t bands;
};

template <class T>
FSDP_KERNEL moments_of_bands(call::ChannelMoments c, BandMoments out) {
  const T* x = as<T>(c.x) + first_column<T>();
  const int64_t channels_left = c.channels - first_column<T>();
  const Pack<T> origin = load(x, channels_left);
  PartialMoments<kWidth<T>> part{};
  for_each_row<T>(
      c.rows, c.channels, [&](int64_t row, int64_t left) { return load(x + row * c.channels, left); },
      [&](int64_t, const Pack<T>& values) {
        part.merge({1, generate<kWidth<T>>([&](int i) { return values[i] - origin[i]; }), {}});
      });
  if (!merge_down_block(part)) return;
  const int64_t at = blockIdx.y * c.channels + first_column<T>();
  store(out.means + at, channels_left, part.mean);
  store(out.squares + at, channels_left, part.squares);
  if (first_column<T>() == 0) out.counts[blockIdx.y] = part.count;
}

FSDP_KERNEL merge_bands(call::ChannelMoments c, BandMoments in) {
  using Part = PartialMoments<kWidth<float>>;
  const int64_t channel = first_column<float>();
  const auto read = [&](int64_t band, int64_t left) {
    const int64_t at = band * c.channels + channel;
    return Part{in.counts[band], widen(load(in.means + at, left)), widen(load(in.squares + at, left))};
  };
  Part part{};
  for_each_row<float>(in.bands, c.channels, read, [&](int64_t, const Part& band) { part.merge(band); });
  if (!merge_down_block(part)) return;
  const auto origin = load_columns<float>(c.x, c.channels);
  unroll<kWidth<float>>([&](int i) { part.mean[i] += origin[i]; });
  store(c.moments + channel, c.channels - channel, part.mean);
  store(c.moments + c.channels + channel, c.channels - channel, part.squares);
  if (channel == 0) math::store_count(c.moments, c.channels, c.rows);
}

template <class T>
FSDP_KERNEL merge_moments(call::MergeMoments c) {
  const int64_t channel = thread_index();
  if (channel >= c.channels) return;
  const math::Moments all = math::merge_channel(c, channel);
  if (c.running_mean.data == nullptr || all.count < 2) return;
  const auto move = [&](T& running, double target) {
    running = static_cast<T>(math::move_towards(static_cast<float>(running), target, c.momentum));
  };
  move(as<T>(c.running_mean)[channel], all.mean);
  move(as<T>(c.running_variance)[channel], all.squares / (all.count - 1));
}

template <class T>
FSDP_KERNEL fixed_statistics(call::FixedStatistics c) {
  const int64_t channel = thread_index();
  if (channel >= c.channels) return;
  c.statistics[channel] = static_cast<float>(as<T>(c.mean)[channel]);
  c.statistics[c.channels + channel] = 1 / sqrtf(static_cast<float>(as<T>(c.variance)[channel]) + c.epsilon);
  if (channel == 0) c.statistics[2 * c.channels] = 0;
}

/// The statistics of a thread's channels.
template <class T>
struct Statistics {
  FSDP_DEVICE Statistics(const float* all, int64_t channels)
      : mean(load_columns<T>({all}, channels)), inverse_deviation(load_columns<T>({all + channels}, channels)) {}

  /// Returns what a channel's deviations are multiplied by.
  FSDP_DEVICE Floats<kWidth<T>> gain(const call::In& weight, int64_t channels) const {
    const auto weights = load_columns<T>(weight, channels);
    return generate<kWidth<T>>([&](int i) { return weights[i] * inverse_deviation[i]; });
  }

  Floats<kWidth<T>> mean, inverse_deviation;
};

template <class T>
FSDP_KERNEL batch_norm(call::BatchNorm c) {
  const int64_t channel = first_column<T>();
  const Statistics<T> statistics(c.statistics, c.channels);
  const auto gain = statistics.gain(c.weight, c.channels);
  const auto bias = load_columns<T>(c.bias, c.channels);
  const auto read = [&](int64_t row, int64_t left) { return load(as<T>(c.x) + row * c.channels + channel, left); };
  for_each_row<T>(c.rows, c.channels, read, [&](int64_t row, const Pack<T>& x) {
    const auto y = [&](int i) { return fmaf(x[i] - statistics.mean[i], gain[i], bias[i]); };
    store(as<T>(c.y) + row * c.channels + channel, c.channels - channel, generate<kWidth<T>>(y));
  });
}

template <class T>
FSDP_KERNEL batch_norm_sums(call::BatchNormSums c, call::Out bias_sums, call::Out weight_sums) {
  const Statistics<T> statistics(c.statistics, c.channels);
  Floats<kWidth<T>> dbias{};
  Floats<kWidth<T>> dweight{};
  const auto read = [&](int64_t row, int64_t left) {
    return BackwardPacks<T>::read(c.dy, c.x, row * c.channels + first_column<T>(), left);
  };
  for_each_row<T>(c.rows, c.channels, read, [&](int64_t, const BackwardPacks<T>& packs) {
    unroll<kWidth<T>>([&](int i) {
      dbias[i] += packs.dy[i];
      dweight[i] = fmaf(packs.dy[i], packs.x[i] - statistics.mean[i], dweight[i]);
    });
  });
  unroll<kWidth<T>>([&](int i) { dweight[i] *= statistics.inverse_deviation[i]; });
  store_column_sums<T>(bias_sums, c.channels, dbias);
  store_column_sums<T>(weight_sums, c.channels, dweight);
}

template <class T>
FSDP_KERNEL batch_norm_backward(call::BatchNormBackward c) {
  const int64_t channel = first_column<T>();
  const Statistics<T> statistics(c.statistics, c.channels);
  const auto gain = statistics.gain(c.weight, c.channels);
  // The part of dy that the statistics absorb is level + slope * (x - mean).
  const float row_weight = c.statistics[2 * c.channels];
  auto level = load_columns<T>({c.sums}, c.channels);
  auto slope = load_columns<T>({c.sums + c.channels}, c.channels);
  unroll<kWidth<T>>([&](int i) {
    level[i] *= row_weight;
    slope[i] *= row_weight * statistics.inverse_deviation[i];
  });
  const auto read = [&](int64_t row, int64_t left) {
    return BackwardPacks<T>::read(c.dy, c.x, row * c.channels + channel, left);
  };
  for_each_row<T>(c.rows, c.channels, read, [&](int64_t row, const BackwardPacks<T>& packs) {
    const auto dx = [&](int i) {
      return (packs.dy[i] - fmaf(packs.x[i] - statistics.mean[i], slope[i], level[i])) * gain[i];
    };
    store(as<T>(c.dx) + row * c.channels + channel, c.channels - channel, generate<kWidth<T>>(dx), c.dx.add);
  });
}

template <class T>
FSDP_KERNEL fixed_batch_norm_backward(call::BatchNormBackward c) {
  const int64_t channel = first_column<T>();
  const auto gain = Statistics<T>(c.statistics, c.channels).gain(c.weight, c.channels);
  const auto read = [&](int64_t row, int64_t left) { return load(as<T>(c.dy) + row * c.channels + channel, left); };
  for_each_row<T>(c.rows, c.channels, read, [&](int64_t row, const Pack<T>& dy) {
    const auto dx = [&](int i) { return dy[i] * gain[i]; };
    store(as<T>(c.dx) + row * c.channels + channel, c.channels - channel, generate<kWidth<T>>(dx), c.dx.add);
  });
}

}  // namespace

void run(const Queue& queue, const call::ChannelMoments& c) {
  const ColumnGrid threads(c.rows, c.channels, c.x.dtype);
  const int64_t numel = threads.bands() * c.channels;
  const Block memory = queue.scratch((2 * numel + threads.bands()) * size_of(DType::kFloat32));
  auto* start = reinterpret_cast<float*>(memory.data());
  const BandMoments bands{start, start + numel, start + 2 * numel, threads.bands()};
  launch_columns(FSDP_BY_TYPE(moments_of_bands)[c.x.dtype], threads, queue, c, bands);
  launch_columns(merge_bands, ColumnGrid::one_band(c.channels), queue, c, bands);
}

void run(const Queue& queue, const call::MergeMoments& c) {
  launch_threads(FSDP_BY_TYPE(merge_moments)[c.running_mean.dtype], c.channels, queue, c);
}

void run(const Queue& queue, const call::FixedStatistics& c) {
  launch_threads(FSDP_BY_TYPE(fixed_statistics)[c.mean.dtype], c.channels, queue, c);
}

void run(const Queue& queue, const call::BatchNorm& c) {
  launch_columns(FSDP_BY_TYPE(batch_norm)[c.x.dtype], {c.rows, c.channels, c.x.dtype}, queue, c);
}

void run(const Queue& queue, const call::BatchNormSums& c) {
  const ColumnSums dbias(queue, {c.sums}, c.rows, c.channels, c.x.dtype);
  const ColumnSums dweight(queue, {c.sums + c.channels}, c.rows, c.channels, c.x.dtype);
  launch_columns(FSDP_BY_TYPE(batch_norm_sums)[c.x.dtype], dbias.threads(), queue, c, dbias.target(), dweight.target());
  dbias.finish();
  dweight.finish();
}

void run(const Queue& queue, const call::BatchNormBackward& c) {
  const auto kernels = c.sums != nullptr ? FSDP_BY_TYPE(batch_norm_backward) : FSDP_BY_TYPE(fixed_batch_norm_backward);
  launch_columns(kernels[c.dy.dtype], {c.rows, c.channels, c.dy.dtype}, queue, c);
}

void load_batch_norm(KernelTable& table) {
  add_kernels(table, call::BatchNormCalls());
  preload(FSDP_BY_TYPE(moments_of_bands), merge_bands, FSDP_BY_TYPE(merge_moments), FSDP_BY_TYPE(fixed_statistics),
          FSDP_BY_TYPE(batch_norm), FSDP_BY_TYPE(batch_norm_sums), FSDP_BY_TYPE(batch_norm_backward),
          FSDP_BY_TYPE(fixed_batch_norm_backward));
}

}  // namespace fsdp::kernels::cuda
