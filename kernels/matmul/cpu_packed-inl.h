// Matmuls in fp32 for AVX2, where oneDNN is up to twice as slow on the few rows of a micro-batch.
//
// A thread packs a block of b into panels, which stay in its cache while all rows of a pass by. Meanwhile it prefetches
// the next block, since b is usually a weight that comes from memory. No sum depends on the number of threads.

/// Requests a block of a matrix, a few cache lines at a time.
class Prefetcher {
 public:
  /// The block will have been requested after so many calls of advance().
  Prefetcher(Strided<const float*> block, int64_t rows, int64_t columns, int64_t calls)
      : block_(block),
        rows_(rows),
        columns_(columns),
        lines_(std::min(ceil_div(rows * ceil_div(columns, kCacheLineFloats), calls), kMostLines)) {}

  HWY_INLINE void advance() {
    for (int64_t line = 0; line < lines_ && row_ < rows_; ++line) {
      __builtin_prefetch(block_.data + row_ * block_.stride + column_, 0, 2);
      column_ += kCacheLineFloats;
      if (column_ < columns_) continue;
      column_ = 0;
      ++row_;
    }
  }

 private:
  static constexpr int64_t kMostLines = 32;  // A core cannot wait for more at once.

  Strided<const float*> block_;
  int64_t rows_, columns_, lines_;
  int64_t row_ = 0, column_ = 0;
};

inline Strided<const float*> floats_of(const Matrix& whole, int64_t row, int64_t column) {
  return {static_cast<const float*>(tile_of(whole, DType::kFloat32, row, column).data), whole.stride};
}

/// multiply_small takes no factor, and no transposed b.
inline SmallProduct as_small(const Gemm& whole) {
  return {.c = whole.c,
          .c_stride = whole.c_stride,
          .a = static_cast<const float*>(whole.a.data),
          .a_row_step = whole.a.transposed ? 1 : whole.a.stride,
          .a_inner_step = whole.a.transposed ? whole.a.stride : 1,
          .b = static_cast<const float*>(whole.b.data),
          .b_stride = whole.b.stride,
          .m = whole.m,
          .n = whole.n,
          .k = whole.k,
          .add = whole.add};
}

/// Cuts `terms` rows of `count` floats into panels of kWidth columns, whose rows lie kStride apart.
template <int64_t kWidth, int64_t kStride>
HWY_INLINE void cut_into_panels(float* to, Strided<const float*> from, int64_t terms, int64_t count) {
  constexpr int64_t kTermsAtOnce = 8;  // So few rows are read side by side, and whole cache lines are written.
  for (int64_t first = 0; first < terms; first += kTermsAtOnce) {
    for (int64_t column = 0; column < count; column += kWidth) {
      for (int64_t term = first; term < std::min(first + kTermsAtOnce, terms); ++term) {
        float* row = to + (column / kWidth * terms + term) * kStride;
        const float* source = from.data + term * from.stride + column;
        if (HWY_LIKELY(column + kStride <= count)) {
          std::memcpy(row, source, kStride * sizeof(float));
        } else {
          std::fill(std::copy_n(source, count - column, row), row + kStride, 0.0F);
        }
      }
    }
  }
}

/// Packs the b of `block`, with its factor.
HWY_NOINLINE void pack_b(float* to, const Gemm& block) {
  constexpr int64_t kWidth = PackedPlan::kPanelColumns;
  if (block.b.transposed) {
    for (int64_t column = 0; column < block.n; column += kWidth)
      transpose({to + column * block.k, kWidth}, floats_of(block.b, 0, column), std::min(block.n - column, kWidth),
                block.k);
  } else {
    cut_into_panels<kWidth, kWidth>(to, floats_of(block.b, 0, 0), block.k, block.n);
  }
  if (block.factor != 1) scale_span({to}, {to}, round_up(block.n, kWidth) * block.k, block.factor);
}

/// Takes the tiles at the lower and right edges of c. A panel's zeros let the sums stay whole vectors.
HWY_NOINLINE void multiply_edge(SmallProduct tile) {
  if (tile.n % kLanes == 0) return multiply_small(tile);
  std::array<float, kTileRows * PackedPlan::kPanelColumns> sums;
  const Out c{tile.c, DType::kFloat32, std::exchange(tile.add, false)};
  const int64_t c_stride = std::exchange(tile.c_stride, PackedPlan::kPanelColumns);
  const int64_t columns = std::exchange(tile.n, round_up(tile.n, kLanes));
  tile.c = sums.data();
  multiply_small(tile);
  for (int64_t row = 0; row < tile.m; ++row) scale_span(c + row * c_stride, {&sums[row * tile.c_stride]}, columns, 1);
}

/// It is a function of its own, so that nothing else competes for the registers.
HWY_NOINLINE void multiply_whole_tile(const SmallProduct& given) {
  SmallProduct tile = given;
  tile.b_stride = PackedPlan::kPanelColumns;  // The caller has set this too, but here the compiler sees a constant.
  for (int row = 0; row < kTileRows; ++row) {
    __builtin_prefetch(tile.c + row * tile.c_stride);
    __builtin_prefetch(tile.c + row * tile.c_stride + PackedPlan::kPanelColumns - 1);
  }
  multiply_tile<kTileRows, PackedPlan::kPanelColumns / kLanes>(tile, 0, Whole{0});
}

/// A block of a product, and what is due before and after it while its part of c is in the cache.
struct PackedBlock {
  /// `row` counts from the block's first.
  void begin_row(int64_t row) const {
    if (is_first && call.bias.data != nullptr)
      scale_span(call.c + offset_of(row), call.bias + offset_of(0) % call.n, gemm.n, 1);
  }
  void end_row(int64_t row) const {
    if (is_last) apply_epilogue(call, offset_of(row), gemm.n);
  }
  int64_t offset_of(int64_t row) const { return gemm.c - static_cast<float*>(call.c.data) + row * call.n; }

  const call::Matmul& call;
  Gemm gemm;
  const float* a;  // It is null if a is read where it lies.
  const float* b;
  bool is_first, is_last;  // These are among the blocks of terms.
};

inline void multiply_block(const PackedBlock& packed, Prefetcher next) {
  const Gemm& block = packed.gemm;
  constexpr int64_t kWidth = PackedPlan::kPanelColumns;
  SmallProduct tile = as_small(block);
  tile.b_stride = kWidth;
  if (packed.a != nullptr) tile.a_inner_step = PackedPlan::kPanelRows;
  for (int64_t row = 0; row < block.m; row += kTileRows) {
    tile.m = std::min<int64_t>(block.m - row, kTileRows);
    tile.a = packed.a != nullptr ? packed.a + row / kTileRows * PackedPlan::kPanelRows * block.k
                                 : floats_of(block.a, row, 0).data;
    for (int64_t i = 0; i < tile.m; ++i) packed.begin_row(row + i);
    for (int64_t column = 0; column < block.n; column += kWidth) {
      tile.n = std::min(block.n - column, kWidth);
      tile.b = packed.b + column * block.k;
      tile.c = block.c + row * block.c_stride + column;
      next.advance();
      if (tile.m == kTileRows && tile.n == kWidth) {
        multiply_whole_tile(tile);
      } else {
        multiply_edge(tile);
      }
    }
    for (int64_t i = 0; i < tile.m; ++i) packed.end_row(row + i);
  }
}

inline void multiply_part(const call::Matmul& call, const Gemm& part, const PackedPlan& plan, float* scratch) {
  float* packed_a = plan.a_floats > 0 ? scratch : nullptr;
  float* packed_b = scratch + plan.a_floats;
  const std::array most{plan.block_rows, plan.block_columns, plan.block_terms};
  for (int64_t row = 0; row < part.m; row += plan.block_rows) {
    for (int64_t term = 0; term < part.k; term += plan.block_terms) {
      for (int64_t column = 0; column < part.n; column += plan.block_columns) {
        const Gemm block = part_of(part, {row, column, term}, most);
        if (packed_a != nullptr && column == 0)
          cut_into_panels<kTileRows, PackedPlan::kPanelRows>(packed_a, floats_of(block.a, 0, 0), block.k, block.m);
        pack_b(packed_b, block);
        const int64_t next_column = (column + block.n) % part.n;
        const Gemm next = part_of(part, {row, next_column, next_column > 0 ? term : (term + block.k) % part.k}, most);
        const auto [rows, columns] = next.b.transposed ? std::pair(next.n, next.k) : std::pair(next.k, next.n);
        const int64_t tiles = ceil_div(block.m, kTileRows) * ceil_div(block.n, PackedPlan::kPanelColumns);
        multiply_block({call, block, packed_a, packed_b, term == 0, term + block.k == part.k},
                       {floats_of(next.b, 0, 0), rows, columns, tiles});
      }
    }
  }
}

/// Returns whether one thread had best read both operands where they lie. That gives the bits of packing them.
inline bool needs_no_packing(const call::Matmul& call, const PackedPlan& plan) {
  const bool crowded = call.n % (kCrowdedStride / 2) == 0 || (call.transpose_a && call.m % (kCrowdedStride / 2) == 0);
  return plan.row_parts * plan.column_parts == 1 && is_small(call) && !crowded && !call.transpose_b &&
         call.n % kLanes == 0 && call.factor == 1 && call.bias.data == nullptr;
}

/// Computes the whole of a call, with its bias and its epilogue.
inline void multiply_packed(const Context& context, const call::Matmul& call) {
  const PackedPlan plan(call, context);
  if (needs_no_packing(call, plan)) {
    for (int64_t term = 0; term < call.k; term += plan.block_terms)
      multiply_small(as_small(part_of(gemm_of(call), {0, 0, term}, {call.m, call.n, plan.block_terms})));
    return apply_epilogue(call, 0, call.m * call.n);
  }
  const Scratch<float> scratch(context.device, plan.floats());
  context.parallel(plan.row_parts * plan.column_parts, Context::kElementsPerWorker, [&](Share share) {
    for (int64_t index = share.begin; index < share.end; ++index) {
      const int64_t row = index / plan.column_parts * plan.part_rows;
      const int64_t column = index % plan.column_parts * plan.part_columns;
      const Gemm part = part_of(gemm_of(call), {row, column, 0}, {plan.part_rows, plan.part_columns, call.k});
      multiply_part(call, part, plan, scratch.data() + share.worker * (plan.a_floats + plan.b_floats));
    }
  });
}
