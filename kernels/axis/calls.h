#pragma once

#include <cstring>

#include "kernels/call.h"

namespace fsdp::kernels::call {

/// A tensor seen as [outer, length, inner]. It has outer * inner lines, whose elements lie `inner` apart.
struct Lines {
  FSDP_HOST_DEVICE int64_t count() const { return outer * inner; }
  /// The offset of a line's first element.
  FSDP_HOST_DEVICE int64_t start(int64_t line) const { return line / inner * length * inner + line % inner; }
  FSDP_HOST_DEVICE Lines with_length(int64_t other) const { return {outer, other, inner}; }

  int64_t outer, length, inner;
};

/// One pass sums each segment of each line. If a line has several, their sums go to workspace, as shorter lines that
/// are then summed in the same way.
struct SumAlong {
  static constexpr const char* kName = "sum_along";
  int64_t cpu_workspace(const cpu::Context& context) const;
  int64_t cuda_workspace() const;

  FSDP_HOST_DEVICE int64_t segment() const { return lines.inner == 1 ? 4096 : 64; }
  FSDP_HOST_DEVICE int64_t segments() const { return ceil_div(lines.length, segment()); }
  SumAlong first_pass(void* sums) const { return {{sums}, x, lines, 1}; }
  SumAlong later_passes(const void* sums) const { return {y, {sums}, lines.with_length(segments()), divisor}; }

  Out y;
  In x;
  Lines lines;
  float divisor;
};

struct TopK {
  static constexpr const char* kName = "top_k";
  int64_t cpu_workspace(const cpu::Context& context) const;

  /// A number above zero, which differs for each element of a line and is larger for a better one.
  FSDP_HOST_DEVICE uint64_t key(float value, int64_t position) const {
    const float merit = (largest ? value : -value) + 0.0F;  // The sum turns -0 into 0.
    uint32_t bits = 0;
    memcpy(&bits, &merit, sizeof bits);
    const bool is_nan = (bits & 0x7fffffffU) > 0x7f800000U;
    const uint32_t order = is_nan ? ~0U : bits >> 31 != 0 ? ~bits : bits | 0x80000000U;
    return uint64_t{order} << 32 | static_cast<uint32_t>(~position);
  }
  static FSDP_HOST_DEVICE int32_t position_of(uint64_t key) { return static_cast<int32_t>(~key); }

  int32_t* indices;
  In x;
  Lines lines;
  int64_t k;
  bool largest;
};

/// `lines` describes x. The lines of y and of the index have `picks` elements.
struct GatherElements {
  static constexpr const char* kName = "gather_elements";

  void* y;
  const void* x;
  const int32_t* index;
  Lines lines;
  int64_t picks;
  int64_t element_bytes;  // 1, 2 or 4.
};

/// `lines` describes y. The lines of x and of the index have `picks` elements.
struct ScatterAdd {
  static constexpr const char* kName = "scatter_add";

  Out y;
  In x;
  const int32_t* index;
  Lines lines;
  int64_t picks;
};

using AxisCalls = List<SumAlong, TopK, GatherElements, ScatterAdd>;

}  // namespace fsdp::kernels::call
