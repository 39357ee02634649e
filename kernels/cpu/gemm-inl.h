// What the operations that multiply through gemm.h share: half types, and a product for each thread.

/// The part of an operand from (`row`, `column`) on.
inline Matrix tile_of(const Matrix& whole, DType dtype, int64_t row, int64_t column) {
  if (whole.transposed) std::swap(row, column);
  return {(In{whole.data, dtype} + (row * whole.stride + column)).data, whole.stride, whole.transposed};
}

/// Returns the part of a product from this row, column and term on, with at most the extents given.
inline Gemm part_of(const Gemm& whole, std::array<int64_t, 3> first, std::array<int64_t, 3> most,
                    DType dtype = DType::kFloat32) {
  const auto [row, column, term] = first;
  return {.c = whole.c + row * whole.c_stride + column,
          .c_stride = whole.c_stride,
          .a = tile_of(whole.a, dtype, row, term),
          .b = tile_of(whole.b, dtype, term, column),
          .m = std::min(whole.m - row, most[0]),
          .n = std::min(whole.n - column, most[1]),
          .k = std::min(whole.k - term, most[2]),
          .add = whole.add || term > 0,
          .factor = whole.factor};
}

/// A copy of `rows` by `columns` of an operand, in fp32 at `to`.
inline Matrix widen(const Context& context, float* to, const Matrix& from, DType dtype, int64_t rows, int64_t columns) {
  if (from.transposed) std::swap(rows, columns);
  const int64_t stride = spread_stride(columns);
  copy_rows(context, {{to}, stride}, {{from.data, dtype}, from.stride}, rows, columns);
  return {to, stride, from.transposed};
}

/// Multiplies through copies of the operands in fp32, kHalfTile terms at a time. m and n are at most kHalfTile, and
/// widened_floats says how much room the copies need. bf16 is not copied if the processor can multiply it as it is.
inline void multiply_staged(const Context& context, const Gemm& whole, DType dtype, float* wide_a, float* wide_b) {
  const bool native = dtype == DType::kBFloat16 && has_bf16_matmul();
  for (int64_t inner = 0; inner < whole.k; inner += kHalfTile) {
    Gemm part = part_of(whole, {0, 0, inner}, {whole.m, whole.n, kHalfTile}, dtype);
    if (native && try_multiply_as(dtype, part, context.threads)) continue;
    part.a = widen(context, wide_a, part.a, dtype, part.m, part.k);
    part.b = widen(context, wide_b, part.b, dtype, part.k, part.n);
    multiply(part, context.threads);
  }
}

/// Context::parallel for a body that multiplies, and so may throw.
template <class Body>
void parallel_matmuls(const Context& context, int64_t items, int64_t elements, const Body& body) {
  std::atomic<bool> failed = false;
  context.parallel(items, elements, [&](Share share) {
    try {
      body(share);
    } catch (const Error&) {
      failed = true;
    }
  });
  require(!failed, "oneDNN failed to multiply a batch of matrices; memory may have run out");
}
