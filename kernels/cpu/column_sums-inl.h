/// Sums down the columns of a matrix in two stages: fixed blocks of rows in parallel, then the blocks in order.
class ColumnSums {
 public:
  ColumnSums(const Context& context, int64_t rows, int64_t width)
      : context_(context),
        rows_(rows),
        blocks_(ceil_div(rows, kSumRows)),
        stride_(round_up(width, kLanes)),
        partial_(context.device, blocks_ * stride_) {}

  /// Calls `body(row, sums)` for each row, which adds its terms to the `width` floats at `sums`.
  template <class Body>
  HWY_INLINE void accumulate(const Body& body) const {
    context_.parallel(blocks_, kSumRows * stride_, [&](Share share) {
      const Body local = body;
      for (int64_t block = share.begin; block < share.end; ++block) {
        float* sums = partial_.data() + block * stride_;
        std::fill_n(sums, stride_, 0.0f);
        const int64_t end = std::min(rows_, (block + 1) * kSumRows);
        for (int64_t row = block * kSumRows; row < end; ++row) local(row, sums);
      }
    });
  }

  /// Writes the totals of `count` columns from `first` on, unless y was left out.
  void write(Out y, int64_t first, int64_t count) const {
    if (y.data == nullptr) return;
    for_elements(context_, count, [y, partial = partial_.data() + first, blocks = blocks_, stride = stride_](auto at) {
      Floats total = 0.0f;
      for (int64_t block = 0; block < blocks; ++block) total = total + load(partial + block * stride, at);
      store(y, at, total);
    });
  }

 private:
  const Context& context_;
  int64_t rows_;
  int64_t blocks_;
  int64_t stride_;
  Scratch<float> partial_;
};
