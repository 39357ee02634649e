#pragma once

#include "kernels/call.h"

namespace fsdp::kernels::call {

/// One product for each group, whose rows only the device knows. x is rows by inputs, y is rows by outputs, and the
/// weights are groups by outputs by inputs.
/// By pass, c = a * b stands for y = x * weight^T, for dx = dy * weight, or for dweight = dy^T * x.
struct GroupedMatmul {
  static constexpr const char* kName = "grouped_matmul";
  double flops() const { return 2 * static_cast<double>(rows * inputs) * static_cast<double>(outputs); }
  int64_t cpu_workspace(const cpu::Context& context) const;

  enum class Pass : uint8_t { kForward, kInput, kWeight };

  /// A part of c that lies within one group. It is m by n, and sums k terms. The first three members are the offsets
  /// at which its matrices start. A tile whose m is not positive is spare.
  struct Tile {
    int64_t c, a, b;
    int64_t m, n, k;
  };

  FSDP_HOST_DEVICE int64_t c_stride() const { return pass == Pass::kForward ? outputs : inputs; }
  FSDP_HOST_DEVICE int64_t a_stride() const { return pass == Pass::kForward ? inputs : outputs; }
  FSDP_HOST_DEVICE int64_t b_stride() const { return inputs; }

  /// Returns how many tiles of `side` by `side` cover c, however the rows are grouped.
  int64_t tiles(int64_t side) const {
    const int64_t bands = pass == Pass::kWeight ? groups * ceil_div(outputs, side) : rows / side + groups;
    return bands * ceil_div(c_stride(), side);
  }

  /// Tiles are numbered along bands of rows. Group g starts at band offsets[g] / side + g, which leaves each group the
  /// bands that it needs and at most one more. So a tile finds its group by bisection, and no table is built.
  FSDP_HOST_DEVICE Tile tile(int64_t index, int64_t side) const {
    const int64_t across = ceil_div(c_stride(), side);
    const int64_t band = index / across;
    const int64_t column = index % across * side;
    const auto clip = [side](int64_t extent) { return extent < side ? extent : side; };
    const int64_t n = clip(c_stride() - column);
    if (pass == Pass::kWeight) {
      const int64_t group = band / ceil_div(outputs, side);
      const int64_t output = band % ceil_div(outputs, side) * side;
      const int64_t row = offsets[group];
      return {.c = (group * outputs + output) * inputs + column,
              .a = row * outputs + output,
              .b = row * inputs + column,
              .m = clip(outputs - output),
              .n = n,
              .k = offsets[group + 1] - row};
    }
    const auto first_band = [&](int64_t group) { return offsets[group] / side + group; };
    const int64_t group = last_group([&](int64_t each) { return first_band(each) <= band; });
    const int64_t row = offsets[group] + (band - first_band(group)) * side;
    return {.c = row * c_stride() + column,
            .a = row * a_stride(),
            .b = group * outputs * inputs + (pass == Pass::kForward ? column * inputs : column),
            .m = clip(offsets[group + 1] - row),
            .n = n,
            .k = a_stride()};
  }

  /// Returns the last group for which `holds` does, given that it does for group 0 and for none after a failure.
  template <class Predicate>
  FSDP_HOST_DEVICE int64_t last_group(Predicate holds) const {
    int64_t low = 0;
    for (int64_t high = groups; high - low > 1;) {
      const int64_t middle = (low + high) / 2;
      if (holds(middle)) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return low;
  }

  Pass pass;
  Out c;
  In a, b;
  const int32_t* offsets;
  int64_t groups, rows, inputs, outputs;
};

using GroupedMatmulCalls = List<GroupedMatmul>;

}  // namespace fsdp::kernels::call
