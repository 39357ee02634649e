// Matmuls, by oneDNN. Sums are in fp32.
#include "kernels/cpu/gemm.h"
#include "kernels/elementwise/calls.h"
#include "kernels/matmul/calls.h"
#include "kernels/matmul/workspace.h"

HWY_BEFORE_NAMESPACE();
namespace fsdp::kernels::cpu::HWY_NAMESPACE {
namespace {

/// The part of an operand from (`row`, `column`) on.
inline Matrix tile_of(Strided<In> whole, bool transposed, int64_t row, int64_t column) {
  if (transposed) std::swap(row, column);
  return {(whole.data + (row * whole.stride + column)).data, whole.stride, transposed};
}

/// A copy of `rows` by `columns` of an operand, in fp32 at `to`.
inline Matrix widen(const Context& context, float* to, const Matrix& from, DType dtype, int64_t rows, int64_t columns) {
  if (from.transposed) std::swap(rows, columns);
  const int64_t stride = spread_stride(columns);
  copy_rows(context, {{to}, stride}, {{from.data, dtype}, from.stride}, rows, columns);
  return {to, stride, from.transposed};
}

/// Multiplies a tile at a time, so that the workspace stays small however large the matrices are. Tiles of bf16 go to
/// the processor as they are if it can multiply them, and all others are widened.
inline void multiply_halves(const Context& context, const call::Matmul& call, Strided<In> a, Strided<In> b) {
  const auto extent = [](int64_t whole, int64_t first = 0) { return std::min(whole - first, kHalfTile); };
  const Scratch<float> wide_a(context.device, widened_floats(call.m, call.k));
  const Scratch<float> wide_b(context.device, widened_floats(call.k, call.n));
  const Scratch<float> wide_c(context.device, extent(call.m) * extent(call.n));
  const DType dtype = call.a.dtype;
  const bool native = dtype == DType::kBFloat16 && has_bf16_matmul();
  const bool biased = call.bias.data != nullptr;
  for (int64_t row = 0; row < call.m; row += kHalfTile) {
    for (int64_t column = 0; column < call.n; column += kHalfTile) {
      const int64_t m = extent(call.m, row);
      const int64_t n = extent(call.n, column);
      if (biased) copy_rows(context, {{wide_c.data()}, n}, {call.bias + column, 0}, m, n);
      for (int64_t inner = 0; inner < call.k; inner += kHalfTile) {
        const int64_t k = extent(call.k, inner);
        const Matrix left = tile_of(a, call.transpose_a, row, inner);
        const Matrix right = tile_of(b, call.transpose_b, inner, column);
        Gemm gemm{wide_c.data(), n, left, right, m, n, k, biased || inner > 0};
        if (native && try_multiply_as(dtype, gemm, context.threads)) continue;
        gemm.a = widen(context, wide_a.data(), left, dtype, m, k);
        gemm.b = widen(context, wide_b.data(), right, dtype, k, n);
        multiply(gemm, context.threads);
      }
      copy_rows(context, {call.c + (row * call.n + column), call.n}, {{wide_c.data()}, n}, m, n);
    }
  }
}

/// Multiplies by copies of b's tiles. spreads_b says when that pays.
inline void multiply_spread(const Context& context, const Gemm& whole) {
  const int64_t stride = spread_stride(kSpreadColumns);
  const Scratch<float> tile(context.device, kSpreadRows * stride);
  const Strided<In> a{{whole.a.data}, whole.a.stride};
  const Strided<In> b{{whole.b.data}, whole.b.stride};
  for (int64_t column = 0; column < whole.n; column += kSpreadColumns) {
    for (int64_t inner = 0; inner < whole.k; inner += kSpreadRows) {
      Gemm part = whole;
      part.c += column;
      part.a = tile_of(a, whole.a.transposed, 0, inner);
      part.b = {tile.data(), stride};
      part.n = std::min(whole.n - column, kSpreadColumns);
      part.k = std::min(whole.k - inner, kSpreadRows);
      part.add = whole.add || inner > 0;
      copy_rows(context, {{tile.data()}, stride}, {{tile_of(b, false, inner, column).data}, b.stride}, part.k, part.n);
      multiply(part, context.threads);
    }
  }
}

inline void multiply_with_bias(const Context& context, const call::Matmul& call) {
  const int64_t a_stride = call.transpose_a ? call.m : call.k;
  const int64_t b_stride = call.transpose_b ? call.k : call.n;
  if (call.a.dtype != DType::kFloat32) return multiply_halves(context, call, {call.a, a_stride}, {call.b, b_stride});

  const bool biased = call.bias.data != nullptr;
  if (biased) copy_rows(context, {call.c, call.n}, {call.bias, 0}, call.m, call.n);
  const Matrix a{call.a.data, a_stride, call.transpose_a};
  const Matrix b{call.b.data, b_stride, call.transpose_b};
  const Gemm gemm{static_cast<float*>(call.c.data), call.n, a, b, call.m, call.n, call.k, biased || call.c.add};
  if (HWY_TARGET == HWY_AVX2 && spreads_b(call)) return multiply_spread(context, gemm);
  multiply(gemm, context.threads);
}

inline void run(const Context& context, const call::Matmul& call) {
  multiply_with_bias(context, call);
  const In c{call.c.data, call.c.dtype};
  if (call.residual.data != nullptr) context.run(call::Add{call.c, c, call.residual, 1, call.m * call.n});
  if (call.activated.data != nullptr) context.run(call::Activate{call.activated, c, call.m * call.n, call.activation});
}

/// Multiplies on the calling thread. Half types are widened into `scratch`.
inline void multiply_alone(const call::Matmul& call, float* scratch) {
  Gemm gemm{static_cast<float*>(call.c.data),
            call.n,
            {call.a.data, call.transpose_a ? call.m : call.k, call.transpose_a},
            {call.b.data, call.transpose_b ? call.k : call.n, call.transpose_b},
            call.m,
            call.n,
            call.k,
            call.c.add};
  if (call.a.dtype == DType::kFloat32) return multiply(gemm, 1);
  float* wide_b = scratch + call.m * call.k;
  scale_span({scratch}, call.a, call.m * call.k, 1);
  scale_span({wide_b}, call.b, call.k * call.n, 1);
  gemm.a.data = scratch;
  gemm.b.data = wide_b;
  gemm.c = wide_b + call.k * call.n;
  gemm.add = false;
  multiply(gemm, 1);
  scale_span(call.c, {gemm.c}, call.m * call.n, 1);
}

inline void run(const Context& context, const call::BatchedMatmul& call) {
  if (!is_small(call.first)) {
    for (int64_t index = 0; index < call.batch; ++index) run(context, call[index]);
    return;
  }
  const int64_t elements = matmul_elements(call.first);
  const int64_t each = call.first.a.dtype == DType::kFloat32 ? 0 : elements;
  const Scratch<float> scratch(context.device, context.workers(call.batch, elements) * each);
  std::atomic<bool> failed = false;
  context.parallel(call.batch, elements, [&](Share share) {
    try {
      for (int64_t i = share.begin; i < share.end; ++i) multiply_alone(call[i], scratch.data() + share.worker * each);
    } catch (const Error&) {
      failed = true;
    }
  });
  require(!failed, "oneDNN failed to multiply a batch of matrices; memory may have run out");
}

}  // namespace
}  // namespace fsdp::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
