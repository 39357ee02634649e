// Loops over vectors, and loads and stores of fp32, bf16 and fp16.
//
// A loop's body is written once and compiled twice, for whole vectors and for the last, partial one. So an element's
// result does not depend on where it lies, and no byte past the end is touched.

using call::In;
using call::Out;

/// The kLanes elements from `index` on.
struct Whole {
  int64_t index;
};

/// Fewer than kLanes elements, at the end of a loop. The lanes past them load as zero, and are not stored.
struct Part {
  int64_t index;
  int64_t count;
};

template <class Body>
HWY_INLINE void for_vectors(int64_t begin, int64_t end, const Body& body) {
  int64_t index = begin;
  for (; index + kLanes <= end; index += kLanes) body(Whole{index});
  if (kLanes > 1 && index < end) body(Part{index, end - index});
}

/// Replaces the lanes past the end with `filler`.
HWY_INLINE Floats pad(Whole /*at*/, Floats x, float /*filler*/) { return x; }
HWY_INLINE Floats pad(Part at, Floats x, float filler) { return select(hn::FirstN(FloatTag(), at.count), x, filler); }

template <class T>
using TagOf = hn::Rebind<T, FloatTag>;

template <class T>
HWY_INLINE hn::Vec<TagOf<T>> load_raw(const T* data, Whole at) {
  return hn::LoadU(TagOf<T>(), data + at.index);
}

template <class T>
HWY_INLINE void store_raw(T* data, Whole at, hn::Vec<TagOf<T>> x) {
  hn::StoreU(x, TagOf<T>(), data + at.index);
}

template <class T>
HWY_INLINE hn::Vec<TagOf<T>> load_raw(const T* data, Part at) {
#if HWY_MEM_OPS_MIGHT_FAULT
  std::array<T, kLanes> padded{};
  std::memcpy(padded.data(), data + at.index, at.count * sizeof(T));
  return load_raw(padded.data(), Whole{0});
#else
  return hn::MaskedLoad(hn::FirstN(TagOf<T>(), at.count), TagOf<T>(), data + at.index);
#endif
}

template <class T>
HWY_INLINE void store_raw(T* data, Part at, hn::Vec<TagOf<T>> x) {
#if HWY_MEM_OPS_MIGHT_FAULT
  std::array<T, kLanes> padded;
  store_raw(padded.data(), Whole{0}, x);
  std::memcpy(data + at.index, padded.data(), at.count * sizeof(T));
#else
  hn::BlendedStore(x, hn::FirstN(TagOf<T>(), at.count), TagOf<T>(), data + at.index);
#endif
}

// The 16-bit formats, in the low half of each word. Highway 1.0 truncates bf16, and has no infinity or NaN in fp16
// where the processor lacks the conversion; these round to nearest even on every target.

HWY_INLINE Condition is_nan(Floats x) { return hn::IsNaN(x.v); }

/// Drops the low bits of a word, rounding to nearest even.
template <int kBits>
HWY_INLINE Words round_off(Words bits) {
  return shift_right<kBits>(bits + ((1U << (kBits - 1)) - 1) + (shift_right<kBits>(bits) & 1U));
}

HWY_INLINE Words to_bfloat16(Floats x) { return select_bits(is_nan(x), 0x7fc0U, round_off<16>(to_bits(x))); }

inline constexpr uint32_t kFloat16Rebias = (127 - 15) << 23;

HWY_INLINE Words to_float16(Floats x) {
  const Floats magnitude = abs(x);
  const Words normal = round_off<13>(to_bits(magnitude) + -kFloat16Rebias);
  const Words subnormal = to_bits(magnitude + 0.5f) & 0x7ffU;  // The last place of 0.5 is fp16's smallest step.
  const Words finite = select_bits(magnitude < 0x1p-14f, subnormal, normal);
  const Words bits = select_bits(magnitude < 65520.0f, finite, select_bits(is_nan(x), 0x7e00U, 0x7c00U));
  return bits | (shift_right<16>(to_bits(x)) & 0x8000U);
}

HWY_INLINE Floats from_float16(Words half) {
  const Words magnitude = half & 0x7fffU;
  const Floats steps = to_floats(magnitude);
  const Words normal = shift_left<13>(magnitude) + kFloat16Rebias;
  const Words large = select_bits(steps < float{0x7c00}, normal, normal + kFloat16Rebias);
  return from_bits(select_bits(steps < float{0x400}, to_bits(steps * 0x1p-24f), large) |
                   shift_left<16>(half ^ magnitude));
}

template <class At>
HWY_INLINE Floats load(const float* x, At at) {
  return load_raw(x, at);
}

template <class At>
HWY_INLINE void store(float* y, At at, Floats value) {
  store_raw(y, at, value.v);
}

// The dtype is a branch and not a template parameter: it never changes within a loop, so it is predicted perfectly.
// A loop cannot throw, so Operands and scale_now refuse the other dtypes before it starts.

HWY_INLINE Floats from_half(DType dtype, Words half) {
  switch (dtype) {
    case DType::kBFloat16: return from_bits(shift_left<16>(half));
    case DType::kFloat16: return from_float16(half);
    case DType::kFloat32:
    FSDP_CASE_NOT_COMPUTE_TYPES:
      break;
  }
  __builtin_unreachable();
}

HWY_INLINE Words to_half(DType dtype, Floats x) {
  switch (dtype) {
    case DType::kBFloat16: return to_bfloat16(x);
    case DType::kFloat16: return to_float16(x);
    case DType::kFloat32:
    FSDP_CASE_NOT_COMPUTE_TYPES:
      break;
  }
  __builtin_unreachable();
}

template <class At>
HWY_INLINE Floats load(In x, At at) {
  if (HWY_LIKELY(x.dtype == DType::kFloat32)) return load(static_cast<const float*>(x.data), at);
  const Words half = hn::PromoteTo(WordTag(), load_raw(static_cast<const uint16_t*>(x.data), at));
  return from_half(x.dtype, half);
}

template <class At>
HWY_INLINE void store(Out y, At at, Floats value) {
  if (y.add) value = load(In{y.data, y.dtype}, at) + value;
  if (HWY_LIKELY(y.dtype == DType::kFloat32)) return store(static_cast<float*>(y.data), at, value);
  const Words half = to_half(y.dtype, value);
  store_raw(static_cast<uint16_t*>(y.data), at, hn::DemoteTo(TagOf<uint16_t>(), hn::BitCast(IntTag(), half.v)));
}

/// Returns the same operand, `elements` further on.
HWY_INLINE In operator+(In x, int64_t elements) {
  return {static_cast<const std::byte*>(x.data) + elements * size_of(x.dtype), x.dtype};
}

HWY_INLINE Out operator+(Out y, int64_t elements) {
  return {static_cast<std::byte*>(y.data) + elements * size_of(y.dtype), y.dtype, y.add};
}

/// Sums vectors in runs, and then the runs. In a single chain, rounding would grow with the length of a row.
class VectorSum {
 public:
  HWY_INLINE VectorSum() : total_(0.0f), run_(0.0f) {}

  HWY_INLINE void add(Floats term) {
    run_ = run_ + term;
    if (++terms_ % kRun == 0) {
      total_ = total_ + run_;
      run_ = 0.0f;
    }
  }

  HWY_INLINE Floats lanes() const { return total_ + run_; }
  HWY_INLINE float value() const { return sum_of_lanes(lanes()); }

 private:
  static constexpr uint64_t kRun = 32;

  Floats total_;
  Floats run_;
  uint64_t terms_ = 0;
};

/// The sum of `term(at)` over `count` elements, in an order that depends on the count alone.
template <class Term>
HWY_INLINE float sum_over(int64_t count, const Term& term) {
  VectorSum sum;
  for_vectors(0, count, [&](auto at) { sum.add(pad(at, term(at), 0)); });
  return sum.value();
}

inline float dot_product(In a, In b, int64_t count) {
  return sum_over(count, [=](auto at) { return load(a, at) * load(b, at); });
}

/// Shares an element-wise loop among the threads. `body` should capture by value: each thread works on a copy of its
/// own, which the compiler can keep in registers because no store can change it.
template <class Body>
HWY_INLINE void for_elements(const Context& context, int64_t numel, const Body& body) {
  constexpr int64_t kChunk = 256;  // A chunk holds whole vectors and whole cache lines.
  context.parallel(ceil_div(numel, kChunk), kChunk, [&](Share share) {
    const Body local = body;
    for_vectors(share.begin * kChunk, std::min(share.end * kChunk, numel), local);
  });
}

/// Shares `body(row)` among the threads. `body` should capture by value, as for for_elements.
template <class Body>
HWY_INLINE void for_rows(const Context& context, int64_t rows, int64_t columns, const Body& body) {
  context.parallel(rows, columns, [&](Share share) {
    const Body local = body;
    for (int64_t row = share.begin; row < share.end; ++row) local(row);
  });
}

inline void scale_span(Out y, In x, int64_t numel, float factor) {
  for_vectors(0, numel, [=](auto at) { store(y, at, load(x, at) * factor); });
}

/// A block of a row-major matrix. A stride of zero repeats one row.
template <class Operand>
struct Strided {
  Operand data;
  int64_t stride;
};

inline void copy_rows(const Context& context, Strided<Out> to, Strided<In> from, int64_t rows, int64_t columns,
                      float factor = 1) {
  for_rows(context, rows, columns, [=](int64_t row) {
    const Out y = to.data + row * to.stride;
    const In x = from.data + row * from.stride;
    for_vectors(0, columns, [&](auto at) { store(y, at, load(x, at) * factor); });
  });
}
