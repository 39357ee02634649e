// One kernel serves every function, dtype and layout, by branches that all threads take alike. A thread has four
// consecutive results, and moves an operand's four elements at once where they are neighbours.
#include <limits>

#include "kernels/cuda/pack.cuh"
#include "kernels/cuda/run.h"
#include "kernels/map/calls.h"
#include "kernels/math/scalar.h"

namespace fsdp::kernels::math {
namespace {

/// The sine of pi times `half_turns`. sinf would keep a table in local memory, so the angle is reduced here, in fp64.
/// That costs no accuracy up to angles of about 1e9.
FSDP_LANE_FUNCTION float sine_of_half_turns(double half_turns) {
  const double whole = ::rint(half_turns);
  const auto rest = static_cast<float>(half_turns - whole);
#ifdef __CUDA_ARCH__
  const float sine = sinpif(rest);
#else
  const float sine = sinf(rest * 3.14159265f);
#endif
  return ::rint(whole * 0.5) == whole * 0.5 ? sine : -sine;
}

FSDP_LANE_FUNCTION float full_sin(float x) { return sine_of_half_turns(x * M_1_PI); }
FSDP_LANE_FUNCTION float full_cos(float x) { return sine_of_half_turns(x * M_1_PI + 0.5); }
FSDP_LANE_FUNCTION float full_pow(float a, float b) { return powf(a, b); }
FSDP_LANE_FUNCTION float round_down(float x) { return floorf(x); }
FSDP_LANE_FUNCTION float round_to_even(float x) { return rintf(x); }
FSDP_LANE_FUNCTION uint32_t to_bits(float x) {
  uint32_t bits = 0;
  memcpy(&bits, &x, sizeof bits);
  return bits;
}

#include "kernels/map/math-inl.h"

}  // namespace
}  // namespace fsdp::kernels::math

namespace fsdp::kernels::cuda {
namespace {

constexpr int kMapWidth = 4;
using Quad = Floats<kMapWidth>;

/// Drops the first element and appends `last`. A loop that is not unrolled goes through a quad this way, since indexing
/// it would move it out of the registers.
FSDP_DEVICE Quad shift_in(const Quad& quad, float last = 0) { return {quad[1], quad[2], quad[3], last}; }

FSDP_DEVICE float read_one(const call::In& x, int64_t offset) {
  if (x.dtype == DType::kInt32) return static_cast<float>(as<int32_t>(x)[offset]);
  if (x.dtype == DType::kBool) return as<uint8_t>(x)[offset];
  return with_type(x, [&](const auto* data) { return static_cast<float>(data[offset]); });
}

FSDP_DEVICE int32_t saturate(float x) {
  using Limits = std::numeric_limits<int32_t>;
  if (fabsf(x) < 0x1p31f) return static_cast<int32_t>(x);
  return x > 0 ? Limits::max() : x < 0 ? Limits::min() : 0;
}

FSDP_DEVICE void write_one(const call::Out& y, int64_t offset, float value) {
  if (y.dtype == DType::kInt32) {
    as<int32_t>(y)[offset] = saturate(value);
  } else if (y.dtype == DType::kBool) {
    as<uint8_t>(y)[offset] = value != 0 ? 1 : 0;
  } else {
    with_type(y, [&](auto* data) {
      using Element = std::remove_pointer_t<decltype(data)>;
      data[offset] = static_cast<Element>(y.add ? value + static_cast<float>(data[offset]) : value);
    });
  }
}

FSDP_DEVICE Quad read_quad(const call::MapInput& input, int64_t first, int64_t left) {
  const auto all = [](float value) { return Quad{value, value, value, value}; };
  if (input.x.data == nullptr) return all(input.number);
  const call::Walk::Position at = input.walk.locate(first);
  if (at.run >= kMapWidth && input.walk.strides[0] == 0) return all(read_one(input.x, at.offset));
  if (at.run >= kMapWidth && input.walk.strides[0] == 1 && is_compute_type(input.x.dtype)) {
    return with_type(input.x, [&](const auto* data) {
      return widen(load<std::remove_cvref_t<decltype(*data)>, kMapWidth>(data + at.offset, kMapWidth));
    });
  }
  Quad quad{};
#pragma unroll 1
  for (int i = 0; i < kMapWidth; ++i) {
    quad = shift_in(quad, i < left ? read_one(input.x, input.walk.locate(first + i).offset) : 0);
  }
  return quad;
}

FSDP_KERNEL map_quads(call::Map m) {
  const int64_t first = thread_index() * kMapWidth;
  const int64_t left = m.numel - first;
  if (left <= 0) return;
  Quad a = read_quad(m.a, first, left);
  Quad b = read_quad(m.b, first, left);
  Quad c = read_quad(m.c, first, left);
  // Unrolling would copy every function four times. The results replace a.
#pragma unroll 1
  for (int i = 0; i < kMapWidth; ++i) {
    a = shift_in(a, math::evaluate(m.formula, a[0], b[0], c[0]));
    b = shift_in(b);
    c = shift_in(c);
  }
  const call::Walk::Position at = m.y_walk.locate(first);
  if (at.run >= kMapWidth && m.y_walk.strides[0] == 1 && is_compute_type(m.y.dtype)) {
    return store(m.y, at.offset, kMapWidth, a);
  }
#pragma unroll 1
  for (int i = 0; i < kMapWidth && i < left; ++i) {
    write_one(m.y, m.y_walk.locate(first + i).offset, a[0]);
    a = shift_in(a);
  }
}

}  // namespace

void run(const Queue& queue, const call::Map& c) { launch_threads(map_quads, ceil_div(c.numel, kMapWidth), queue, c); }

void load_map(KernelTable& table) {
  add_kernels(table, call::MapCalls());
  preload(map_quads);
}

}  // namespace fsdp::kernels::cuda
