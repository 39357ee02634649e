// The vocabulary of kernels/math/scalar.h on Highway's vectors, and reductions across lanes.

#undef FSDP_LANE_FUNCTION
#define FSDP_LANE_FUNCTION HWY_INLINE

namespace hn = hwy::HWY_NAMESPACE;

using FloatTag = hn::ScalableTag<float>;
using WordTag = hn::RebindToUnsigned<FloatTag>;
using IntTag = hn::RebindToSigned<FloatTag>;

inline constexpr int64_t kLanes = hn::MaxLanes(FloatTag());
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

/// A vector that a scalar converts to, so that formulas read the same as they do on scalars.
template <class Tag>
struct Lanes {
  HWY_INLINE Lanes(hn::Vec<Tag> vector) : v(vector) {}                   // NOLINT(google-explicit-constructor)
  HWY_INLINE Lanes(hn::TFromD<Tag> value) : v(hn::Set(Tag(), value)) {}  // NOLINT(google-explicit-constructor)

  hn::Vec<Tag> v;
};

using Floats = Lanes<FloatTag>;
using Words = Lanes<WordTag>;
using Condition = hn::Mask<FloatTag>;

HWY_INLINE Floats operator+(Floats a, Floats b) { return hn::Add(a.v, b.v); }
HWY_INLINE Floats operator-(Floats a, Floats b) { return hn::Sub(a.v, b.v); }
HWY_INLINE Floats operator*(Floats a, Floats b) { return hn::Mul(a.v, b.v); }
HWY_INLINE Floats operator/(Floats a, Floats b) { return hn::Div(a.v, b.v); }
HWY_INLINE Condition operator<(Floats a, Floats b) { return hn::Lt(a.v, b.v); }
HWY_INLINE Condition operator<=(Floats a, Floats b) { return hn::Le(a.v, b.v); }
HWY_INLINE Floats select(Condition condition, Floats a, Floats b) { return hn::IfThenElse(condition, a.v, b.v); }
HWY_INLINE Floats fma(Floats a, Floats b, Floats c) { return hn::MulAdd(a.v, b.v, c.v); }
HWY_INLINE Floats max(Floats a, Floats b) { return hn::Max(a.v, b.v); }
HWY_INLINE Floats abs(Floats x) { return hn::Abs(x.v); }
HWY_INLINE Floats sqrt(Floats x) { return hn::Sqrt(x.v); }
HWY_INLINE Floats log(Floats x) { return hn::Log(FloatTag(), x.v); }
HWY_INLINE Floats cos(Floats x) { return hn::Cos(FloatTag(), x.v); }

HWY_INLINE Words operator+(Words a, Words b) { return hn::Add(a.v, b.v); }
HWY_INLINE Words operator^(Words a, Words b) { return hn::Xor(a.v, b.v); }
HWY_INLINE Words operator&(Words a, Words b) { return hn::And(a.v, b.v); }
HWY_INLINE Words operator|(Words a, Words b) { return hn::Or(a.v, b.v); }
HWY_INLINE Words select_bits(Condition condition, Words a, Words b) {
  return hn::IfThenElse(hn::RebindMask(WordTag(), condition), a.v, b.v);
}

template <int kBits>
HWY_INLINE Words shift_left(Words x) {
  return hn::ShiftLeft<kBits>(x.v);
}

template <int kBits>
HWY_INLINE Words shift_right(Words x) {
  return hn::ShiftRight<kBits>(x.v);
}

template <int kBits>
HWY_INLINE Words rotate_left(Words x) {
  return hn::RotateRight<32 - kBits>(x.v);
}

HWY_INLINE Floats to_floats(Words x) { return hn::ConvertTo(FloatTag(), hn::BitCast(IntTag(), x.v)); }
HWY_INLINE Floats from_bits(Words bits) { return hn::BitCast(FloatTag(), bits.v); }
HWY_INLINE Words to_bits(Floats x) { return hn::BitCast(WordTag(), x.v); }

/// The low 32 bits of first, first + 1, and so on.
HWY_INLINE Words count_from(int64_t first) { return Words(hn::Iota(WordTag(), 0)) + static_cast<uint32_t>(first); }

HWY_INLINE float sum_of_lanes(Floats x) { return hn::GetLane(hn::SumOfLanes(FloatTag(), x.v)); }
HWY_INLINE float max_of_lanes(Floats x) { return hn::GetLane(hn::MaxOfLanes(FloatTag(), x.v)); }

/// The result is within about an ulp, and NaN for NaN. It is zero below -60, early enough that neither it nor its
/// product with a gradient is denormal: those cost some processors a hundred cycles each, in matmuls too.
HWY_INLINE Floats exp(Floats x) {
  // x = n ln 2 + r. Adding 1.5 * 2^23 rounds n to an integer, and leaves its biased form in the low bits.
  constexpr float kRounder = 0x1.8p23f + 127;
  const Floats biased = fma(x, 1.44269504f, kRounder);
  const Floats n = biased - kRounder;
  const Floats r = fma(n, -1.42860682e-6f, fma(n, -0.693145752f, x));
  // Taylor's series, whose next term is below 6e-9.
  const Floats high = fma(fma(fma(1.0f / 5040, r, 1.0f / 720), r, 1.0f / 120), r, 1.0f / 24);
  const Floats series = fma(fma(fma(fma(high, r, 1.0f / 6), r, 0.5f), r, 1.0f), r, 1.0f);
  return select(x < -60.0f, 0.0f, series * from_bits(shift_left<23>(to_bits(biased))));
}
