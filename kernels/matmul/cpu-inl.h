// Matmuls, by oneDNN unless they have one row, or are in fp32 with AVX2. Sums are in fp32.
#include "kernels/matmul/calls.h"
#include "kernels/matmul/workspace.h"

HWY_BEFORE_NAMESPACE();
namespace fsdp::kernels::cpu::HWY_NAMESPACE {
namespace {

/// A bias must be in c before this product is added to it.
inline Gemm gemm_of(const call::Matmul& call) {
  return {.c = static_cast<float*>(call.c.data),
          .c_stride = call.n,
          .a = {call.a.data, call.transpose_a ? call.m : call.k, call.transpose_a},
          .b = {call.b.data, call.transpose_b ? call.k : call.n, call.transpose_b},
          .m = call.m,
          .n = call.n,
          .k = call.k,
          .add = call.c.add || call.bias.data != nullptr,
          .factor = call.factor};
}

/// Applies the residual and the activation, or the activation's slope, to `count` elements of c from `first` on.
HWY_NOINLINE void apply_epilogue(const call::Matmul& call, int64_t first, int64_t count) {
  const Out c = call.c, activated = call.activated;
  const In sums{c.data, c.dtype}, residual = call.residual, preactivation = call.preactivation;
  const Activation activation = call.activation;
  const int64_t end = first + count;
  if (residual.data != nullptr)
    for_vectors(first, end, [=](auto at) { store(c, at, load(sums, at) + load(residual, at)); });
  if (activated.data != nullptr)
    for_vectors(first, end, [=](auto at) { store(activated, at, activate(activation, load(sums, at))); });
  if (preactivation.data != nullptr) {
    for_vectors(first, end,
                [=](auto at) { store(c, at, activate_backward(activation, load(sums, at), load(preactivation, at))); });
  }
}

#if HWY_TARGET == HWY_AVX2
#include "kernels/matmul/cpu_packed-inl.h"
#endif

/// Multiplies a tile at a time, so that the workspace stays small however large the matrices are.
inline void multiply_halves(const Context& context, const call::Matmul& call) {
  const Gemm whole = gemm_of(call);
  const auto extent = [](int64_t all, int64_t first = 0) { return std::min(all - first, kHalfTile); };
  const Scratch<float> wide_a(context.device, widened_floats(call.m, call.k));
  const Scratch<float> wide_b(context.device, widened_floats(call.k, call.n));
  const Scratch<float> wide_c(context.device, extent(call.m) * extent(call.n));
  const DType dtype = call.a.dtype;
  const bool biased = call.bias.data != nullptr;
  for (int64_t row = 0; row < call.m; row += kHalfTile) {
    for (int64_t column = 0; column < call.n; column += kHalfTile) {
      const int64_t m = extent(call.m, row);
      const int64_t n = extent(call.n, column);
      if (biased) copy_rows(context, {{wide_c.data()}, n}, {call.bias + column, 0}, m, n);
      const Matrix a = tile_of(whole.a, dtype, row, 0), b = tile_of(whole.b, dtype, 0, column);
      multiply_staged(context, {wide_c.data(), n, a, b, m, n, call.k, biased}, dtype, wide_a.data(), wide_b.data());
      copy_rows(context, {call.c + (row * call.n + column), call.n}, {{wide_c.data()}, n}, m, n, call.factor);
    }
  }
}

/// Writes the products of one row with `kRows` rows of b, from `first` on. Several streams keep the memory busy.
template <int kRows>
HWY_INLINE void dot_rows(const call::Matmul& call, int64_t first) {
  std::array<hn::Vec<FloatTag>, kRows> sums;
  sums.fill(hn::Zero(FloatTag()));
  std::array<In, kRows> rows;
  for (int i = 0; i < kRows; ++i) rows[i] = call.b + (first + i) * call.k;
  for_vectors(0, call.k, [&](auto at) {
    const Floats x = load(call.a, at);
    for (int i = 0; i < kRows; ++i) sums[i] = fma(x, load(rows[i], at), sums[i]).v;
  });
  for (int i = 0; i < kRows; ++i) {
    const Part at{first + i, 1};
    const Floats sum = sum_of_lanes(sums[i]);
    store(call.c, at, call.bias.data != nullptr ? load(call.bias, at) + sum : sum * call.factor);
  }
}

/// A linear layer on one token is bound by reading its weight, so each element is read once and as it is stored.
inline void multiply_one_row(const Context& context, const call::Matmul& call) {
  constexpr int kRows = 4;
  for_rows(context, call.n / kRows, kRows * call.k, [=](int64_t group) { dot_rows<kRows>(call, group * kRows); });
  for (int64_t row = call.n / kRows * kRows; row < call.n; ++row) dot_rows<1>(call, row);
}

inline void run(const Context& context, const call::Matmul& call) {
  if (call.m == 1 && call.transpose_b) {
    multiply_one_row(context, call);
  } else if (call.a.dtype != DType::kFloat32) {
    multiply_halves(context, call);
  } else {
#if HWY_TARGET == HWY_AVX2
    return multiply_packed(context, call);
#else
    if (call.bias.data != nullptr) copy_rows(context, {call.c, call.n}, {call.bias, 0}, call.m, call.n);
    multiply(gemm_of(call), context.threads);
#endif
  }
  if (call.residual.data == nullptr && call.activated.data == nullptr && call.preactivation.data == nullptr) return;
  context.parallel(call.m * call.n, 1,
                   [&](Share share) { apply_epilogue(call, share.begin, share.end - share.begin); });
}

inline void run(const Context& context, const call::WeightGradient& call) {
  run(context, call.product);
  context.run(call.sum());
}

/// Multiplies on the calling thread. Half types are widened into `scratch`.
inline void multiply_alone(const call::Matmul& call, float* scratch) {
  Gemm gemm = gemm_of(call);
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
  parallel_matmuls(context, call.batch, elements, [&](Share share) {
    for (int64_t i = share.begin; i < share.end; ++i) multiply_alone(call[i], scratch.data() + share.worker * each);
  });
}

}  // namespace
}  // namespace fsdp::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
