// Pooling, and gates on an image's channels. Vectors run along the channels of one pixel.
#include "kernels/pooling/calls.h"

HWY_BEFORE_NAMESPACE();
namespace fsdp::kernels::cpu::HWY_NAMESPACE {
namespace {

using call::Pixel;

/// Shares `body(index, pixel)` among the threads, for images of `height` by `width`.
template <class Body>
HWY_INLINE void for_pixels(const Context& context, const call::PoolShape& shape, int64_t height, int64_t width,
                           const Body& body) {
  for_rows(context, shape.batch * height * width, shape.channels, [=](int64_t index) {
    body(index, Pixel{index / width / height, index / width % height, index % width});
  });
}

/// Calls `body(place, offset in x)` for each input in an output's window.
template <class Body>
HWY_INLINE void for_inputs(const call::PoolShape& shape, Pixel output, const Body& body) {
  const call::Axis& down = shape.down;
  const call::Axis& across = shape.across;
  for (int64_t i = down.first_tap(output.row); i < down.end_tap(output.row); ++i) {
    const int64_t row = (output.image * down.inputs + down.input_of(output.row, i)) * across.inputs;
    for (int64_t j = across.first_tap(output.column); j < across.end_tap(output.column); ++j) {
      body(static_cast<float>(i * across.taps + j), (row + across.input_of(output.column, j)) * shape.channels);
    }
  }
}

inline void average(const call::Pool& call, int64_t index, Pixel output) {
  const Out y = call.y + index * call.shape.channels;
  for_vectors(0, call.shape.channels, [&](auto at) {
    VectorSum sum;
    for_inputs(call.shape, output, [&](float /*place*/, int64_t offset) { sum.add(load(call.x + offset, at)); });
    store(y, at, sum.lanes() * call.shape.place_weight());
  });
}

inline void take_maximum(const call::Pool& call, int64_t index, Pixel output) {
  const call::PoolShape& shape = call.shape;
  const Out y = call.y + index * shape.channels;
  const Out winners = call.winners + index * shape.channels;
  const auto first_place =
      static_cast<float>(shape.down.first_tap(output.row) * shape.across.taps + shape.across.first_tap(output.column));
  for_vectors(0, shape.channels, [&](auto at) {
    Floats best = -kInfinity;
    Floats winner = first_place;
    for_inputs(shape, output, [&](float place, int64_t offset) {
      const Floats value = load(call.x + offset, at);
      const Condition wins = hn::Or(best < value, is_nan(value));
      best = select(wins, value, best);
      winner = select(wins, place, winner);
    });
    store(y, at, best);
    store(winners, at, winner);
  });
}

inline void run(const Context& context, const call::Pool& call) {
  for_pixels(context, call.shape, call.shape.down.outputs, call.shape.across.outputs, [=](int64_t index, Pixel output) {
    call.winners.data != nullptr ? take_maximum(call, index, output) : average(call, index, output);
  });
}

/// Each input collects from the windows that cover it, so no two threads write one element.
inline void run(const Context& context, const call::PoolBackward& call) {
  const call::Axis down = call.shape.down;
  const call::Axis across = call.shape.across;
  const float factor = call.winners.data != nullptr ? 1 : call.shape.place_weight();
  for_pixels(context, call.shape, down.inputs, across.inputs, [=](int64_t index, Pixel input) {
    const Out dx = call.dx + index * call.shape.channels;
    const int64_t first_row = down.first_output(input.row);
    const int64_t end_row = down.end_output(input.row);
    const int64_t first_column = across.first_output(input.column);
    const int64_t end_column = across.end_output(input.column);
    for_vectors(0, call.shape.channels, [&](auto at) {
      Floats sum = 0.0f;
      for (int64_t row = first_row; row < end_row; ++row) {
        for (int64_t column = first_column; column < end_column; ++column) {
          const int64_t offset = ((input.image * down.outputs + row) * across.outputs + column) * call.shape.channels;
          Floats term = load(call.dy + offset, at);
          if (call.winners.data != nullptr) {
            const Floats place = static_cast<float>((input.row - down.input_of(row, 0)) * across.taps + input.column -
                                                    across.input_of(column, 0));
            term = select(hn::Eq(load(call.winners + offset, at).v, place.v), term, 0.0f);
          }
          sum = sum + term;
        }
      }
      store(dx, at, sum * factor);
    });
  });
}

inline void run(const Context& context, const call::GateChannels& call) {
  for_rows(context, call.batch * call.pixels, call.channels, [=](int64_t pixel) {
    const Out y = call.y + pixel * call.channels;
    const In x = call.x + pixel * call.channels;
    const In gate = call.gate + pixel / call.pixels * call.channels;
    for_vectors(0, call.channels, [&](auto at) { store(y, at, load(x, at) * logistic_gate(load(gate, at)).value); });
  });
}

inline void run(const Context& context, const call::GateChannelsBackward& call) {
  for_rows(context, call.batch, call.pixels * call.channels, [=](int64_t image) {
    for_vectors(0, call.channels, [&](auto at) {
      const Cdf gate = logistic_gate(load(call.gate + image * call.channels, at));
      VectorSum sum;
      for (int64_t pixel = 0; pixel < call.pixels; ++pixel) {
        const int64_t offset = (image * call.pixels + pixel) * call.channels;
        const Floats dy = load(call.dy + offset, at);
        sum.add(dy * load(call.x + offset, at));
        store(call.dx + offset, at, dy * gate.value);
      }
      store(call.dgate + image * call.channels, at, sum.lanes() * gate.slope);
    });
  });
}

}  // namespace
}  // namespace fsdp::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
