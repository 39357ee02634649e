// The map kernel works on blocks of consecutive results. An operand whose part of a block is not whole, dense vectors
// passes through a buffer. So there is one loop that computes, and every element takes the same instructions.
#include "kernels/map/calls.h"

HWY_BEFORE_NAMESPACE();
namespace fsdp::kernels::cpu::HWY_NAMESPACE {
namespace {

/// Applies a function of the C library to each lane.
HWY_NOINLINE hn::Vec<FloatTag> by_lane(float (*function)(float, float), hn::Vec<FloatTag> a, hn::Vec<FloatTag> b) {
  std::array<float, kLanes> left;
  std::array<float, kLanes> right;
  store(left.data(), Whole{0}, a);
  store(right.data(), Whole{0}, b);
  for (int64_t lane = 0; lane < kLanes; ++lane) left[lane] = function(left[lane], right[lane]);
  return load(left.data(), Whole{0}).v;
}

/// Highway's sine and cosine hold for moderate arguments. The lanes beyond those go to the C library.
HWY_INLINE Floats sine_or_cosine(Floats x, bool cosine) {
  const Condition moderate = abs(x) < 8192.0f;
  const Floats safe = select(moderate, x, 0.0f);
  const Floats fast = cosine ? hn::Cos(FloatTag(), safe.v) : hn::Sin(FloatTag(), safe.v);
  if (HWY_LIKELY(hn::AllTrue(FloatTag(), moderate))) return fast;
  const auto exact = [](float angle, float is_cosine) { return is_cosine != 0 ? std::cos(angle) : std::sin(angle); };
  return select(moderate, fast, by_lane(exact, x.v, Floats(cosine ? 1.0f : 0.0f).v));
}

HWY_INLINE Floats full_sin(Floats x) { return sine_or_cosine(x, false); }
HWY_INLINE Floats full_cos(Floats x) { return sine_or_cosine(x, true); }
HWY_INLINE Floats full_pow(Floats a, Floats b) { return by_lane(::powf, a.v, b.v); }
HWY_INLINE Floats round_down(Floats x) { return hn::Floor(x.v); }
HWY_INLINE Floats round_to_even(Floats x) { return hn::Round(x.v); }

#include "kernels/map/math-inl.h"

HWY_INLINE Floats load_any(In x, Whole at) {
  if (HWY_LIKELY(x.dtype == DType::kFloat32)) return load(static_cast<const float*>(x.data), at);
  if (x.dtype == DType::kInt32) return hn::ConvertTo(FloatTag(), load_raw(static_cast<const int32_t*>(x.data), at));
  if (x.dtype != DType::kBool) return load(x, at);
  return hn::ConvertTo(FloatTag(), hn::PromoteTo(IntTag(), load_raw(static_cast<const uint8_t*>(x.data), at)));
}

HWY_INLINE void store_any(Out y, Whole at, Floats value) {
  if (y.dtype == DType::kInt32) {
    store_raw(static_cast<int32_t*>(y.data), at, hn::ConvertTo(IntTag(), select(is_nan(value), 0.0f, value).v));
  } else if (y.dtype == DType::kBool) {
    const auto flags = hn::BitCast(IntTag(), select_bits(abs(value) <= 0.0f, 0U, 1U).v);
    store_raw(static_cast<uint8_t*>(y.data), at, hn::DemoteTo(TagOf<uint8_t>(), flags));
  } else {
    store(y, at, value);
  }
}

inline constexpr int64_t kMapBlock = 512;

/// Shows one operand to the computing loop, a block at a time.
class MapWindow {
 public:
  MapWindow(In operand, const call::Walk& walk, float number = 0) : operand_(operand), walk_(walk) {
    std::fill_n(reinterpret_cast<float*>(buffer_.data()), kMapBlock, number);
  }

  /// Moves to `count` elements from `first` on, and returns where they lie densely.
  In open(int64_t first, int64_t count, bool read = true) {
    if (operand_.data == nullptr) return {buffer_.data()};
    first_ = first;
    count_ = count;
    const auto [offset, run] = walk_.locate(first);
    buffered_ = walk_.strides[0] != 1 || run < count || count % kLanes != 0;
    if (!buffered_) return operand_ + offset;
    if (read) transfer(false);
    return {buffer_.data(), operand_.dtype};
  }

  void write_back() {
    if (buffered_) transfer(true);
  }

 private:
  void transfer(bool to_operand) {
    const int64_t bytes = size_of(operand_.dtype);
    if (bytes == 4) return transfer_as<4>(to_operand);
    bytes == 2 ? transfer_as<2>(to_operand) : transfer_as<1>(to_operand);
  }

  template <int64_t kBytes>
  HWY_NOINLINE void transfer_as(bool to_operand) {
    const int64_t step = walk_.strides[0] * kBytes;
    for (int64_t done = 0; done < count_;) {
      const auto [offset, run] = walk_.locate(first_ + done);
      const int64_t count = std::min(run, count_ - done);
      std::byte* outside = static_cast<std::byte*>(const_cast<void*>(operand_.data)) + offset * kBytes;
      std::byte* inside = buffer_.data() + done * kBytes;
      if (step == kBytes) {
        std::memcpy(to_operand ? outside : inside, to_operand ? inside : outside, count * kBytes);
      } else if (to_operand) {
        for (int64_t i = 0; i < count; ++i) std::memcpy(outside + i * step, inside + i * kBytes, kBytes);
      } else if (step == 0) {
        std::array<std::byte, kBytes> element;  // A copy, so that the compiler can fill with vectors.
        std::memcpy(element.data(), outside, kBytes);
        for (int64_t i = 0; i < count; ++i) std::memcpy(inside + i * kBytes, element.data(), kBytes);
      } else {
        for (int64_t i = 0; i < count; ++i) std::memcpy(inside + i * kBytes, outside + i * step, kBytes);
      }
      done += count;
    }
  }

  alignas(64) std::array<std::byte, kMapBlock * sizeof(float)> buffer_;
  In operand_;
  const call::Walk& walk_;
  int64_t first_ = 0;
  int64_t count_ = 0;
  bool buffered_ = false;
};

/// The operands have room for `count` elements, rounded up to whole vectors.
HWY_NOINLINE void map_block(call::Formula formula, Out y, In a, In b, In c, int64_t count) {
  for (Whole at{0}; at.index < count; at.index += kLanes) {
    store_any(y, at, evaluate(formula, load_any(a, at), load_any(b, at), load_any(c, at)));
  }
}

inline void run(const Context& context, const call::Map& call) {
  context.parallel(ceil_div(call.numel, kMapBlock), kMapBlock, [&](Share share) {
    MapWindow y({call.y.data, call.y.dtype}, call.y_walk);
    MapWindow a(call.a.x, call.a.walk, call.a.number);
    MapWindow b(call.b.x, call.b.walk, call.b.number);
    MapWindow c(call.c.x, call.c.walk, call.c.number);
    for (int64_t block = share.begin; block < share.end; ++block) {
      const int64_t first = block * kMapBlock;
      const int64_t count = std::min(kMapBlock, call.numel - first);
      const Out out{const_cast<void*>(y.open(first, count, call.y.add).data), call.y.dtype, call.y.add};
      map_block(call.formula, out, a.open(first, count), b.open(first, count), c.open(first, count), count);
      y.write_back();
    }
  });
}

}  // namespace
}  // namespace fsdp::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
