// A thread's share of an array: neighbouring elements, moved 16 bytes at a time.
//
// A tail or a misaligned address changes only how a pack is moved, never the arithmetic on it, so neither needs a
// kernel of its own. `left` counts the elements from an address to the end of its array, and may be negative.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <type_traits>

#include "kernels/call.h"
#include "kernels/cuda/grid.cuh"
#include "kernels/cuda/workspace.h"

namespace fsdp::kernels::cuda {

/// A pack holds this many elements.
template <class T>
inline constexpr int kWidth = kAccessBytes / sizeof(T);
inline constexpr int kFloatWidth = kWidth<float>;

template <size_t kCount>
using Floats = std::array<float, kCount>;

/// Calls `body` with 0 to kCount - 1, unrolled, so that the arrays it indexes stay in registers.
template <int kCount, class Body>
FSDP_DEVICE void unroll(Body body) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) body(i);
}

template <int kCount, class Element>
FSDP_DEVICE auto generate(Element element) {
  std::array<decltype(element(0)), kCount> values;
  unroll<kCount>([&](int i) { values[i] = element(i); });
  return values;
}

template <class Pair>
FSDP_DEVICE uint32_t bits_of(const Pair& pair) {
  uint32_t bits = 0;
  memcpy(&bits, static_cast<const void*>(&pair), sizeof bits);
  return bits;
}

/// Elements as memory holds them. They are widened only when used, so a thread can have several loads in flight.
template <class T, int kCount = kWidth<T>>
struct alignas(std::min<size_t>(sizeof(T) * kCount, kAccessBytes)) Pack {
  static constexpr int kWords = sizeof(T) * kCount / sizeof(uint32_t);

  FSDP_DEVICE float operator[](int i) const {
    if constexpr (std::is_same_v<T, float>) {
      return __uint_as_float(words[i]);
    } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
      return __uint_as_float(i % 2 == 0 ? words[i / 2] << 16 : words[i / 2] & 0xffff0000U);
    } else {
      static_assert(std::is_same_v<T, __half>);
      return __half2float(__half_raw{static_cast<uint16_t>(words[i / 2] >> (i % 2 * 16))});
    }
  }

  static FSDP_DEVICE Pack round(const Floats<kCount>& values) {
    return {generate<kWords>([&](int i) -> uint32_t {
      if constexpr (std::is_same_v<T, float>) {
        return __float_as_uint(values[i]);
      } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
        return bits_of(__floats2bfloat162_rn(values[2 * i], values[2 * i + 1]));
      } else {
        static_assert(std::is_same_v<T, __half>);
        return bits_of(__floats2half2_rn(values[2 * i], values[2 * i + 1]));
      }
    })};
  }

  static FSDP_DEVICE bool fits(const T* at, int64_t left) {
    return left >= kCount && reinterpret_cast<uintptr_t>(at) % alignof(Pack) == 0;
  }

  /// Stores a pack that fits. The intrinsic is an ordinary store, but one that nvcc cannot split into words.
  FSDP_DEVICE void write(T* at) const {
    if constexpr (kWords == 2) {
      __stwb(reinterpret_cast<uint2*>(at), uint2{words[0], words[1]});
    } else {
      unroll<kWords / 4>([&](int i) {
        __stwb(reinterpret_cast<uint4*>(at) + i,
               uint4{words[4 * i], words[4 * i + 1], words[4 * i + 2], words[4 * i + 3]});
      });
    }
  }

  std::array<uint32_t, kWords> words;
};

template <class T>
FSDP_DEVICE const T* as(const call::In& x) {
  return static_cast<const T*>(x.data);
}

template <class T>
FSDP_DEVICE T* as(const call::Out& y) {
  return static_cast<T*>(y.data);
}

/// Calls `body` with the address of an operand whose dtype the kernel was not compiled for. All threads branch alike.
/// A kernel cannot throw, so Operands refuses the other dtypes before it starts.
template <class Operand, class Body>
FSDP_DEVICE auto with_type(const Operand& operand, Body body) {
  switch (operand.dtype) {
    case DType::kFloat32: return body(as<float>(operand));
    case DType::kBFloat16: return body(as<__nv_bfloat16>(operand));
    case DType::kFloat16:
      return body(as<__half>(operand));
    FSDP_CASE_NOT_COMPUTE_TYPES:
      break;
  }
  __builtin_unreachable();
}

/// How many of a pack's elements exist, for a pack that starts before the end.
template <class T>
FSDP_DEVICE int clamp_to_pack(int64_t left) {
  return left < kWidth<T> ? static_cast<int>(left) : kWidth<T>;
}

/// Elements past the end are `padding`.
template <class T, int kCount = kWidth<T>>
FSDP_DEVICE Pack<T, kCount> load(const T* at, int64_t left, float padding = 0) {
  using Packed = Pack<T, kCount>;
  if (Packed::fits(at, left)) return *reinterpret_cast<const Packed*>(at);
  if (left <= 0) return Packed::round(generate<kCount>([&](int) { return padding; }));
  return Packed::round(generate<kCount>([&](int i) { return i < left ? static_cast<float>(at[i]) : padding; }));
}

template <class T, size_t kCount>
FSDP_DEVICE void store(T* at, int64_t left, Floats<kCount> values, bool add = false) {
  using Packed = Pack<T, kCount>;
  if (add) {
    const Packed old = load<T, kCount>(at, left);
    unroll<kCount>([&](int i) { values[i] += old[i]; });
  }
  if (Packed::fits(at, left)) return Packed::round(values).write(at);
  unroll<kCount>([&](int i) {
    if (i < left) at[i] = static_cast<T>(values[i]);
  });
}

/// Stores to an output of any dtype.
template <size_t kCount>
FSDP_DEVICE void store(const call::Out& y, int64_t offset, int64_t left, const Floats<kCount>& values) {
  with_type(y, [&](auto* data) { store(data + offset, left, values, y.add); });
}

FSDP_DEVICE void store_element(const call::Out& y, int64_t offset, float value) {
  with_type(y, [&](auto* data) {
    using Element = std::remove_pointer_t<decltype(data)>;
    data[offset] = static_cast<Element>(y.add ? value + static_cast<float>(data[offset]) : value);
  });
}

template <class T, int kCount>
FSDP_DEVICE Floats<kCount> widen(const Pack<T, kCount>& pack) {
  return generate<kCount>([&](int i) { return pack[i]; });
}

}  // namespace fsdp::kernels::cuda
