// Sums whose order of addition does not depend on the number of threads.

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

inline void run(const Context& context, const call::SumRows& call) {
  const ColumnSums columns(context, call.rows, call.columns);
  columns.accumulate([=](int64_t row, float* sums) {
    const In x = call.x + row * call.columns;
    for_vectors(0, call.columns, [&](auto at) { store(sums, at, load(sums, at) + load(x, at)); });
  });
  columns.write(call.y, 0, call.columns);
}

/// Adds `term(0)` to `term(count - 1)`, each of which costs `elements`.
template <class Term>
HWY_INLINE void add_terms(const Context& context, ExactSum& total, int64_t count, int64_t elements, const Term& term) {
  context.parallel(count, elements, [&](Share share) {
    ExactSum part;
    for (int64_t index = share.begin; index < share.end; ++index) part.add(term(index));
    for (int word = 0; word < ExactSum::kWords; ++word) {
      std::atomic_ref(total.words[word]).fetch_add(part.words[word], std::memory_order_relaxed);
    }
  });
}

inline void run(const Context& context, const call::AddExactly& call) {
  add_terms(context, *call.total, call.numel, kLanes, [&](int64_t index) { return call.x[index]; });
}

inline void raise_to_largest(const Context& context, const call::AddToNorm& call) {
  context.parallel(call.numel, 1, [&](Share share) {
    uint32_t largest = 0;
    for (int64_t i = share.begin; i < share.end; ++i) largest = std::max(largest, math::magnitude_bits(call.x[i]));
    const std::atomic_ref word(call.total->words[0]);
    for (int64_t seen = word; seen < largest && !word.compare_exchange_weak(seen, largest);) {
    }
  });
}

inline void run(const Context& context, const call::AddToNorm& call) {
  if (call.kind == Norm::kMax) return raise_to_largest(context, call);
  add_terms(context, *call.total, ceil_div(call.numel, kSumBlock), kSumBlock, [&](int64_t block) {
    const float* x = call.x + block * kSumBlock;
    return sum_over(std::min(kSumBlock, call.numel - block * kSumBlock), [&](auto at) {
      const Floats value = load(x, at);
      return call.kind == Norm::kTwo ? value * value : abs(value);
    });
  });
}

inline void run(const Context& context, const call::Total& call) {
  ExactSum total;
  run(context, call::AddExactly{&total, call.x, call.numel});
  *call.y = static_cast<float>(total.value());
}

inline void run(const Context& /*context*/, const call::ClipFactor& call) { math::clip_factor(call); }
