// Batch normalisation. Vectors run along the channels, and sums go down blocks of rows that stay in the cache.
#include "kernels/batch_norm/calls.h"
#include "kernels/batch_norm/moments.h"
#include "kernels/batch_norm/workspace.h"

HWY_BEFORE_NAMESPACE();
namespace fsdp::kernels::cpu::HWY_NAMESPACE {
namespace {

/// Cuts a matrix into blocks of rows, by its shape alone, and keeps two rows of partial results for each.
class RowBlocks {
 public:
  RowBlocks(const Context& context, int64_t rows, int64_t channels)
      : context_(context), rows_(rows), channels_(channels), partial_(context.device, count() * 2 * channels) {}

  int64_t count() const { return ceil_div(rows_, kChannelRows); }
  int64_t rows_in(int64_t block) const { return std::min(rows_ - block * kChannelRows, kChannelRows); }
  float* partial(int64_t block) const { return partial_.data() + block * 2 * channels_; }

  /// Calls `body(at, first element, rows, partial results)` for each vector of channels in each block.
  template <class Body>
  HWY_INLINE void for_each(const Body& body) const {
    for_rows(context_, count(), kChannelRows * channels_, [this, body](int64_t block) {
      for_vectors(0, channels_,
                  [&](auto at) { body(at, block * kChannelRows * channels_, rows_in(block), partial(block)); });
    });
  }

 private:
  const Context& context_;
  int64_t rows_;
  int64_t channels_;
  Scratch<float> partial_;
};

inline void run(const Context& context, const call::ChannelMoments& call) {
  const int64_t channels = call.channels;
  const RowBlocks blocks(context, call.rows, channels);
  // Means are kept as distances from the first row, which fp32 resolves however far from zero both are.
  blocks.for_each([=](auto at, int64_t first, int64_t rows, float* partial) {
    const Floats origin = load(call.x, at);
    Floats sum = 0.0f;
    for (int64_t row = 0; row < rows; ++row) sum = sum + (load(call.x + (first + row * channels), at) - origin);
    const Floats mean = sum / static_cast<float>(rows);
    Floats squares = 0.0f;
    for (int64_t row = 0; row < rows; ++row) {
      const Floats deviation = load(call.x + (first + row * channels), at) - origin - mean;
      squares = fma(deviation, deviation, squares);
    }
    store(partial, at, mean);
    store(partial + channels, at, squares);
  });

  const Scratch<math::Moments> merged(context.device, channels);
  std::fill_n(merged.data(), channels, math::Moments());
  for (int64_t block = 0; block < blocks.count(); ++block) {
    const auto rows = static_cast<double>(blocks.rows_in(block));
    const float* partial = blocks.partial(block);
    for (int64_t i = 0; i < channels; ++i) merged.data()[i].merge({rows, partial[i], partial[channels + i]});
  }
  scale_span({call.moments}, call.x, channels, 1);
  for (int64_t i = 0; i < channels; ++i) {
    call.moments[i] = static_cast<float>(call.moments[i] + merged.data()[i].mean);
    call.moments[channels + i] = static_cast<float>(merged.data()[i].squares);
  }
  math::store_count(call.moments, channels, call.rows);
}

inline void run(const Context& /*context*/, const call::MergeMoments& call) {
  for (int64_t channel = 0; channel < call.channels; ++channel) {
    const math::Moments all = math::merge_channel(call, channel);
    if (call.running_mean.data == nullptr || all.count < 2) continue;
    const auto move = [&](Out running, double target) {
      const Part one{channel, 1};
      const float before = hn::GetLane(load(In{running.data, running.dtype}, one).v);
      store(running, one, math::move_towards(before, target, call.momentum));
    };
    move(call.running_mean, all.mean);
    move(call.running_variance, all.squares / (all.count - 1));
  }
}

inline void run(const Context& /*context*/, const call::FixedStatistics& call) {
  for_vectors(0, call.channels, [&](auto at) {
    store(call.statistics, at, load(call.mean, at));
    store(call.statistics + call.channels, at, 1.0f / sqrt(load(call.variance, at) + call.epsilon));
  });
  call.statistics[2 * call.channels] = 0;
}

inline void run(const Context& context, const call::BatchNorm& call) {
  for_rows(context, call.rows, call.channels, [=](int64_t row) {
    const Out y = call.y + row * call.channels;
    const In x = call.x + row * call.channels;
    for_vectors(0, call.channels, [&](auto at) {
      const Floats normal = (load(x, at) - load(call.statistics, at)) * load(call.statistics + call.channels, at);
      store(y, at, fma(normal, load(call.weight, at), load(call.bias, at)));
    });
  });
}

inline void run(const Context& context, const call::BatchNormSums& call) {
  const int64_t channels = call.channels;
  const RowBlocks blocks(context, call.rows, channels);
  blocks.for_each([=](auto at, int64_t first, int64_t rows, float* partial) {
    const Floats mean = load(call.statistics, at);
    Floats dbias = 0.0f;
    Floats dweight = 0.0f;
    for (int64_t offset = first; offset < first + rows * channels; offset += channels) {
      const Floats dy = load(call.dy + offset, at);
      dbias = dbias + dy;
      dweight = fma(dy, load(call.x + offset, at) - mean, dweight);
    }
    store(partial, at, dbias);
    store(partial + channels, at, dweight * load(call.statistics + channels, at));
  });
  for_vectors(0, 2 * channels, [&](auto at) {
    VectorSum sum;
    for (int64_t block = 0; block < blocks.count(); ++block) sum.add(load(blocks.partial(block), at));
    store(call.sums, at, sum.lanes());
  });
}

inline void run(const Context& context, const call::BatchNormBackward& call) {
  for_rows(context, call.rows, call.channels, [=, row_weight = call.statistics[2 * call.channels]](int64_t row) {
    const int64_t first = row * call.channels;
    for_vectors(0, call.channels, [&](auto at) {
      const Floats inverse_deviation = load(call.statistics + call.channels, at);
      Floats dy = load(call.dy + first, at);
      if (call.sums != nullptr) {
        const Floats normal = (load(call.x + first, at) - load(call.statistics, at)) * inverse_deviation;
        dy = fma(fma(normal, load(call.sums + call.channels, at), load(call.sums, at)), -row_weight, dy);
      }
      store(call.dx + first, at, dy * load(call.weight, at) * inverse_deviation);
    });
  });
}

}  // namespace
}  // namespace fsdp::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
