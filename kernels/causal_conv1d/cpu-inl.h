// A thread takes a strip of the channels through the tokens, so the rows that the taps meet are still in its cache.
#include "kernels/causal_conv1d/calls.h"

HWY_BEFORE_NAMESPACE();
namespace fsdp::kernels::cpu::HWY_NAMESPACE {
namespace {

/// Some neighbouring channels, with their weights in fp32.
struct ChannelStrip {
  static constexpr int64_t kWidth = 512;
  /// A row for each lag. The padding keeps the rows from crowding the cache.
  using ByLag = std::array<std::array<float, kWidth + kCacheLineFloats>, call::kMostConv1dTaps>;
  /// The weights, or their gradient, in the order that the parameter has.
  using ByChannel = std::array<float, kWidth * call::kMostConv1dTaps>;

  /// The strip's part of the inputs that one token's taps meet, by lag.
  struct Window {
    std::array<In, call::kMostConv1dTaps> inputs;
    int64_t lags;
  };

  ChannelStrip(const call::CausalConv1dInputs& inputs, int64_t strip)
      : in(inputs), first(strip * kWidth), width(std::min(kWidth, in.channels - first)) {
    ByChannel given;
    scale_span({given.data()}, in.weight + first * in.taps, width * in.taps, 1);
    for (int64_t lag = 0; lag < in.taps; ++lag) {
      for (int64_t channel = 0; channel < width; ++channel) weights[lag][channel] = given[place(channel, lag)];
    }
  }

  int64_t place(int64_t channel, int64_t lag) const { return (channel + 1) * in.taps - 1 - lag; }
  int64_t offset(int64_t token) const { return token * in.channels + first; }

  /// Returns the strip's part of a token, or of the nearest token that exists.
  In part_of(In x, int64_t token) const { return x + offset(std::clamp<int64_t>(token, 0, in.sequences.tokens() - 1)); }

  Window window(int64_t row, int64_t index, In history = {}) const {
    Window seen{.lags = history.data != nullptr ? in.taps : std::min(in.taps, in.sequences.position(row, index) + 1)};
    for (int64_t lag = 0; lag < seen.lags; ++lag) {
      seen.inputs[lag] = lag <= index ? in.x + offset(in.sequences.token(row, index - lag))
                                      : history + offset((row + 1) * (in.taps - 1) + index - lag);
    }
    return seen;
  }

  template <class At>
  HWY_INLINE Floats convolve(const Window& seen, At at) const {
    Floats sum = 0.0f;
    for (int64_t lag = 0; lag < seen.lags; ++lag) {
      sum = fma(load(weights[lag].data(), at), load(seen.inputs[lag], at), sum);
    }
    return sum;
  }

  /// Writes the sums of a token. It also asks for the inputs at `next`, which lie too far away to be foreseen.
  void write_sums(float* sums, const Window& seen, In next) const {
    for_vectors(0, width, [&](auto at) {
      __builtin_prefetch((next + at.index).data);
      store(sums, at, convolve(seen, at));
    });
  }

  void write_gradient(Out dweight, const ByLag& sums) const {
    ByChannel ordered;
    for (int64_t lag = 0; lag < in.taps; ++lag) {
      for (int64_t channel = 0; channel < width; ++channel) ordered[place(channel, lag)] = sums[lag][channel];
    }
    scale_span(dweight + first * in.taps, {ordered.data()}, width * in.taps, 1);
  }

  const call::CausalConv1dInputs in;
  const int64_t first, width;
  HWY_ALIGN ByLag weights;
};

inline void run(const Context& context, const call::CausalConv1d& call) {
  const call::Sequences& sequences = call.in.sequences;
  const int64_t strips = ceil_div(call.in.channels, ChannelStrip::kWidth);
  for_rows(context, strips * sequences.batch, sequences.length * ChannelStrip::kWidth, [=](int64_t item) {
    const ChannelStrip strip(call.in, item % strips);
    const int64_t row = item / strips;
    for (int64_t index = 0; index < sequences.length; ++index) {
      const int64_t token = sequences.token(row, index);
      HWY_ALIGN std::array<float, ChannelStrip::kWidth> sums;
      strip.write_sums(sums.data(), strip.window(row, index, call.history), strip.part_of(call.in.x, token + 1));
      const Out y = call.y + strip.offset(token);
      for_vectors(0, strip.width, [&](auto at) {
        const Floats sum = load(sums.data(), at);
        store(y, at, sum * logistic_gate(sum).value);
      });
    }
    if (call.history.data == nullptr) return;

    const ChannelStrip::Window last = strip.window(row, sequences.length - 1, call.history);
    const int64_t kept = call.in.taps - 1;
    for (int64_t lag = 0; lag < kept; ++lag) {
      scale_span(call.next_history + strip.offset((row + 1) * kept - 1 - lag), last.inputs[lag], strip.width, 1);
    }
  });
}

/// Tokens go from last to first, since an input's gradient takes the gradients of the sums that follow it.
inline void run(const Context& context, const call::CausalConv1dBackward& call) {
  const call::Sequences& sequences = call.in.sequences;
  const int64_t strips = ceil_div(call.in.channels, ChannelStrip::kWidth);
  for_rows(context, strips, sequences.tokens() * ChannelStrip::kWidth, [=](int64_t item) {
    const ChannelStrip strip(call.in, item);
    HWY_ALIGN ChannelStrip::ByLag dweights{}, recent;
    ChannelStrip::Window dsums{};  // These lie in `recent`, and a lag counts forwards within the document.
    for (int64_t token = sequences.tokens() - 1; token >= 0; --token) {
      const int64_t row = token / sequences.length, index = token % sequences.length;
      const ChannelStrip::Window seen = strip.window(row, index);
      const In dy = call.dy + strip.offset(token);
      float* dsum = recent[token % call.in.taps].data();
      strip.write_sums(dsum, seen, strip.part_of(call.in.x, token - call.in.taps));
      for_vectors(0, strip.width, [&, next = strip.part_of(call.dy, token - 1)](auto at) {
        __builtin_prefetch((next + at.index).data);
        const Floats sum = load(dsum, at);
        const Cdf gate = logistic_gate(sum);
        store(dsum, at, load(dy, at) * fma(sum, gate.slope, gate.value));
      });
      for (int64_t lag = 0; lag < seen.lags; ++lag) {
        for_vectors(0, strip.width, [&, x = seen.inputs[lag], sums = dweights[lag].data()](auto at) {
          store(sums, at, fma(load(dsum, at), load(x, at), load(sums, at)));
        });
      }
      if (call.dx.data == nullptr) continue;

      std::shift_right(dsums.inputs.begin(), dsums.inputs.end(), 1);
      dsums.inputs[0] = {dsum};
      dsums.lags = std::min(dsums.lags + 1, call.in.taps);
      const Out dx = call.dx + strip.offset(token);
      for_vectors(0, strip.width, [&](auto at) { store(dx, at, strip.convolve(dsums, at)); });
      if (sequences.position(row, index) == 0) dsums.lags = 0;
    }
    if (call.dweight.data != nullptr) strip.write_gradient(call.dweight, dweights);
  });
}

}  // namespace
}  // namespace fsdp::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
