// The small matrices of one chunk, which stay in a thread's caches.

/// A view of fp32 elements. Without data, it stands for zeros, and a product with it costs nothing.
struct Matrix {
  static Matrix zeros(int64_t rows, int64_t columns) { return {nullptr, rows, columns, 0, 0}; }

  bool is_zero() const { return data == nullptr; }
  float* operator[](int64_t row) const { return data + row * row_step; }
  /// Such a view serves only as the left factor of a product.
  Matrix transposed() const { return {data, columns, rows, column_step, row_step}; }

  float* data;
  int64_t rows, columns;
  int64_t row_step, column_step = 1;
};

/// Sets the elements to `value(row, at)`.
template <class Value>
HWY_INLINE void assign(Matrix y, const Value& value) {
  for (int64_t row = 0; row < y.rows; ++row) {
    for_vectors(0, y.columns, [&](auto at) { store(y[row], at, value(row, at)); });
  }
}

/// y = x, with each row multiplied by its factor.
inline void scale_rows(Matrix y, Matrix x, const float* factors) {
  assign(y, [&](int64_t row, auto at) { return load(x[row], at) * factors[row]; });
}

inline void scale_all(Matrix y, Matrix x, float factor) {
  assign(y, [&](int64_t row, auto at) { return x.is_zero() ? Floats(0.0f) : load(x[row], at) * factor; });
}

HWY_NOINLINE void read_rows(Matrix y, In x, int64_t stride) {
  for (int64_t row = 0; row < y.rows; ++row) scale_span({y[row]}, x + row * stride, y.columns, 1);
}

HWY_NOINLINE void write_rows(Out y, int64_t stride, Matrix x) {
  for (int64_t row = 0; row < x.rows; ++row) scale_span(y + row * stride, {x[row]}, x.columns, 1);
}

inline void multiply(Matrix c, Matrix a, Matrix b, bool add) {
  const int64_t inner = a.is_zero() || b.is_zero() ? 0 : b.rows;
  multiply_small(
      {c.data, c.row_step, a.data, a.row_step, a.column_step, b.data, b.row_step, c.rows, c.columns, inner, add});
}

inline void add_product(Matrix c, Matrix a, Matrix b) { multiply(c, a, b, true); }

/// Hands out a thread's scratch memory like a stack: what is taken from a copy is free again when the copy goes.
class Arena {
 public:
  Arena(float* begin, float* end) : next_(begin), end_(end) {}

  Matrix take(int64_t rows, int64_t columns) {
    const int64_t stride = delta_stride(columns);
    HWY_ASSERT(rows * stride <= end_ - next_);  // DeltaScratch counts the matrices.
    return {std::exchange(next_, next_ + rows * stride), rows, columns, stride};
  }

  Matrix zeros(int64_t rows, int64_t columns) {
    const Matrix y = take(rows, columns);
    std::fill_n(y.data, rows * y.row_step, 0.0f);
    return y;
  }

  Matrix product(Matrix a, Matrix b) {
    const Matrix c = take(a.rows, b.columns);
    multiply(c, a, b, false);
    return c;
  }

  HWY_NOINLINE Matrix transpose(Matrix x) {
    const Matrix y = take(x.columns, x.rows);
    for (int64_t row = 0; row < y.rows; ++row) {
      for (int64_t column = 0; column < y.columns; ++column) y[row][column] = x[column][row];
    }
    return y;
  }

 private:
  float* next_;
  float* end_;
};
