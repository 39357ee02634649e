// Pooling, and gates on an image's channels. A sliding window has a thread for each pack of a pixel. What sums over a
// whole image treats it as a matrix with a row for each pixel.
#include "kernels/cuda/columns.cuh"
#include "kernels/math/scalar.h"
#include "kernels/pooling/calls.h"

namespace fsdp::kernels::cuda {
namespace {

using call::Pixel;

FSDP_DEVICE Pixel pixel_at(int64_t index, int64_t height, int64_t width) {
  const int64_t line = index / width;
  const int64_t image = line / height;
  return {image, line - image * height, index - line * width};
}

/// Returns a tap's place in its window, as `winners` numbers it.
FSDP_DEVICE float place_of(const call::PoolShape& shape, int64_t tap_down, int64_t tap_across) {
  return static_cast<float>(static_cast<int>(tap_down * shape.across.taps + tap_across));
}

/// Calls `body(place, pack)` for each input in an output's window.
template <class T, class Body>
FSDP_DEVICE void for_inputs(const call::Pool& c, const Pixel& output, const Place& at, Body body) {
  const call::Axis& down = c.shape.down;
  const call::Axis& across = c.shape.across;
  for (int64_t i = down.first_tap(output.row); i < down.end_tap(output.row); ++i) {
    const int64_t line = (output.image * down.inputs + down.input_of(output.row, i)) * across.inputs;
    for (int64_t j = across.first_tap(output.column); j < across.end_tap(output.column); ++j) {
      const int64_t offset = (line + across.input_of(output.column, j)) * c.shape.channels + at.column;
      body(place_of(c.shape, i, j), load(as<T>(c.x) + offset, at.left));
    }
  }
}

template <class T>
FSDP_KERNEL max_pool(call::Pool c) {
  const Place at = place_in_matrix(c.shape.channels, kWidth<T>);
  const Pixel output = pixel_at(at.row, c.shape.down.outputs, c.shape.across.outputs);
  if (output.image >= c.shape.batch) return;
  const float first = place_of(c.shape, c.shape.down.first_tap(output.row), c.shape.across.first_tap(output.column));
  auto best = generate<kWidth<T>>([](int) { return -INFINITY; });
  auto winners = generate<kWidth<T>>([&](int) { return first; });
  for_inputs<T>(c, output, at, [&](float place, const Pack<T>& x) {
    unroll<kWidth<T>>([&](int i) {
      const bool wins = best[i] < x[i] || isnan(x[i]);
      best[i] = wins ? x[i] : best[i];
      winners[i] = wins ? place : winners[i];
    });
  });
  store(as<T>(c.y) + at.offset, at.left, best);
  store(as<__nv_bfloat16>(c.winners) + at.offset, at.left, winners);
}

template <class T>
FSDP_KERNEL average_pool(call::Pool c) {
  const Place at = place_in_matrix(c.shape.channels, kWidth<T>);
  const Pixel output = pixel_at(at.row, c.shape.down.outputs, c.shape.across.outputs);
  if (output.image >= c.shape.batch) return;
  Floats<kWidth<T>> sums{};
  for_inputs<T>(c, output, at, [&](float, const Pack<T>& x) { unroll<kWidth<T>>([&](int i) { sums[i] += x[i]; }); });
  const float weight = c.shape.place_weight();
  store(as<T>(c.y) + at.offset, at.left, generate<kWidth<T>>([&](int i) { return sums[i] * weight; }));
}

template <class T>
FSDP_KERNEL average_images(call::Pool c) {
  const int64_t pixels = c.shape.down.inputs * c.shape.across.inputs;
  const int64_t channels = c.shape.channels;
  const float weight = c.shape.place_weight();
  for_each_matrix(c.shape.batch, [&](int64_t image) {
    auto sums = sum_own_rows(as<T>(c.x) + image * pixels * channels, pixels, channels);
    unroll<kWidth<T>>([&](int i) { sums[i] *= weight; });
    store_column_sums<T>(c.y, channels, sums, image, c.shape.batch);
  });
}

/// Each input collects from the windows that cover it, so no two threads write one element.
template <class T>
FSDP_KERNEL pool_backward(call::PoolBackward c) {
  const call::Axis& down = c.shape.down;
  const call::Axis& across = c.shape.across;
  const Place at = place_in_matrix(c.shape.channels, kWidth<T>);
  const Pixel input = pixel_at(at.row, down.inputs, across.inputs);
  if (input.image >= c.shape.batch) return;
  const int64_t end_row = down.end_output(input.row);
  const int64_t first_column = across.first_output(input.column);
  const int64_t end_column = across.end_output(input.column);
  const float weight = c.shape.place_weight();
  Floats<kWidth<T>> sums{};
  for (int64_t row = down.first_output(input.row); row < end_row; ++row) {
    const int64_t line = (input.image * down.outputs + row) * across.outputs;
    for (int64_t column = first_column; column < end_column; ++column) {
      const int64_t offset = (line + column) * c.shape.channels + at.column;
      const Pack<T> dy = load(as<T>(c.dy) + offset, at.left);
      if (c.winners.data == nullptr) {
        unroll<kWidth<T>>([&](int i) { sums[i] = fmaf(dy[i], weight, sums[i]); });
        continue;
      }
      const auto winners = load<__nv_bfloat16, kWidth<T>>(as<__nv_bfloat16>(c.winners) + offset, at.left);
      const float place =
          place_of(c.shape, input.row - down.input_of(row, 0), input.column - across.input_of(column, 0));
      unroll<kWidth<T>>([&](int i) { sums[i] += winners[i] == place ? dy[i] : 0.0f; });
    }
  }
  store(as<T>(c.dx) + at.offset, at.left, sums, c.dx.add);
}

/// Returns the gates of a thread's channels of one image.
template <class T>
FSDP_DEVICE auto gates_of(const call::In& gate, int64_t image, int64_t channels) {
  const Pack<T> logits = load(as<T>(gate) + image * channels + first_column<T>(), channels - first_column<T>());
  return generate<kWidth<T>>([&](int i) { return math::logistic_gate(logits[i]); });
}

template <class T>
FSDP_KERNEL gate_channels(call::GateChannels c) {
  for_each_matrix(c.batch, [&](int64_t image) {
    const auto gates = gates_of<T>(c.gate, image, c.channels);
    const int64_t first = image * c.pixels * c.channels + first_column<T>();
    const auto read = [&](int64_t pixel, int64_t left) { return load(as<T>(c.x) + first + pixel * c.channels, left); };
    for_each_row<T>(c.pixels, c.channels, read, [&](int64_t pixel, const Pack<T>& x) {
      store(as<T>(c.y) + first + pixel * c.channels, c.channels - first_column<T>(),
            generate<kWidth<T>>([&](int i) { return x[i] * gates[i].value; }));
    });
  });
}

template <class T>
FSDP_KERNEL gate_channels_backward(call::GateChannelsBackward c) {
  for_each_matrix(c.batch, [&](int64_t image) {
    const auto gates = gates_of<T>(c.gate, image, c.channels);
    const int64_t first = image * c.pixels * c.channels + first_column<T>();
    const auto read = [&](int64_t pixel, int64_t left) {
      return BackwardPacks<T>::read(c.dy, c.x, first + pixel * c.channels, left);
    };
    Floats<kWidth<T>> sums{};
    for_each_row<T>(c.pixels, c.channels, read, [&](int64_t pixel, const BackwardPacks<T>& packs) {
      unroll<kWidth<T>>([&](int i) { sums[i] = fmaf(packs.dy[i], packs.x[i], sums[i]); });
      store(as<T>(c.dx) + first + pixel * c.channels, c.channels - first_column<T>(),
            generate<kWidth<T>>([&](int i) { return packs.dy[i] * gates[i].value; }));
    });
    unroll<kWidth<T>>([&](int i) { sums[i] *= gates[i].slope; });
    store_column_sums<T>(c.dgate, c.channels, sums, image, c.batch);
  });
}

bool covers_once(const call::Axis& axis) { return axis.taps == axis.inputs && axis.padding == 0; }

void run_global_average(const Queue& queue, call::Pool c) {
  const ColumnSums y(queue, c.y, c.shape.down.inputs * c.shape.across.inputs, c.shape.channels, c.x.dtype,
                     c.shape.batch);
  c.y = y.target();
  launch_columns(FSDP_BY_TYPE(average_images)[c.x.dtype], y.threads(), queue, c);
  y.finish();
}

}  // namespace

void run(const Queue& queue, const call::Pool& c) {
  const auto& [batch, channels, down, across] = c.shape;
  const bool average = c.winners.data == nullptr;
  if (average && covers_once(down) && covers_once(across)) return run_global_average(queue, c);
  const auto kernels = average ? FSDP_BY_TYPE(average_pool) : FSDP_BY_TYPE(max_pool);
  launch_threads(kernels[c.x.dtype], batch * down.outputs * across.outputs * packs_in(channels, c.x.dtype), queue, c);
}

void run(const Queue& queue, const call::PoolBackward& c) {
  const int64_t pixels = c.shape.batch * c.shape.down.inputs * c.shape.across.inputs;
  launch_threads(FSDP_BY_TYPE(pool_backward)[c.dy.dtype], pixels * packs_in(c.shape.channels, c.dy.dtype), queue, c);
}

void run(const Queue& queue, const call::GateChannels& c) {
  launch_columns(FSDP_BY_TYPE(gate_channels)[c.x.dtype], {c.pixels, c.channels, c.x.dtype, c.batch}, queue, c);
}

void run(const Queue& queue, const call::GateChannelsBackward& c) {
  const ColumnSums dgate(queue, c.dgate, c.pixels, c.channels, c.x.dtype, c.batch);
  call::GateChannelsBackward in_bands = c;
  in_bands.dgate = dgate.target();
  launch_columns(FSDP_BY_TYPE(gate_channels_backward)[c.x.dtype], dgate.threads(), queue, in_bands);
  dgate.finish();
}

void load_pooling(KernelTable& table) {
  add_kernels(table, call::PoolingCalls());
  preload(FSDP_BY_TYPE(max_pool), FSDP_BY_TYPE(average_pool), FSDP_BY_TYPE(average_images), FSDP_BY_TYPE(pool_backward),
          FSDP_BY_TYPE(gate_channels), FSDP_BY_TYPE(gate_channels_backward));
}

}  // namespace fsdp::kernels::cuda
