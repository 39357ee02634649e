#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "runtime/arithmetic.h"

namespace fsdp::kernels {

/// A sum of floats with no rounding, so that neither their order nor their split over ranks matters.
///
/// It is a fixed-point number that spans all of fp32, as 32-bit digits in 64-bit words. Carries wait until value(),
/// which leaves room for 2^31 terms in the worst case and makes merging a plain integer all-reduce.
struct ExactSum {
  static constexpr int kDigits = 9;
  static constexpr int kPositiveInfinity = kDigits;  // These three words count terms.
  static constexpr int kNegativeInfinity = kDigits + 1;
  static constexpr int kNotANumber = kDigits + 2;
  static constexpr int kWords = kDigits + 3;

  /// Calls `add(word, amount)` for each word that `term` changes.
  template <class Add>
  FSDP_HOST_DEVICE static void split(float term, Add add) {
    uint32_t bits = 0;
    memcpy(&bits, &term, sizeof bits);
    const bool negative = (bits >> 31) != 0;
    const int exponent = static_cast<int>(bits >> 23) & 0xff;
    const int64_t fraction = bits & 0x7fffff;
    if (exponent == 0xff) {
      const int infinity = negative ? kNegativeInfinity : kPositiveInfinity;
      add(fraction != 0 ? kNotANumber : infinity, int64_t{1});
      return;
    }
    const int shift = exponent == 0 ? 0 : exponent - 1;  // The unit is 2^-149.
    const int64_t wide = (exponent == 0 ? fraction : fraction | 0x800000) << (shift % 32);
    const int64_t sign = negative ? -1 : 1;
    add(shift / 32, sign * (wide & 0xffffffff));
    add(shift / 32 + 1, sign * (wide >> 32));
  }

  FSDP_HOST_DEVICE void add(float term) {
    split(term, [this](int word, int64_t amount) { words[word] += amount; });
  }

  FSDP_HOST_DEVICE double value() const {
    const bool positive = words[kPositiveInfinity] != 0;
    const bool negative = words[kNegativeInfinity] != 0;
    if (words[kNotANumber] != 0 || (positive && negative)) return NAN;
    if (positive || negative) return positive ? HUGE_VAL : -HUGE_VAL;
    double total = 0;
    for (int digit = kDigits - 1; digit >= 0; --digit) total = total * 0x1p32 + static_cast<double>(words[digit]);
    return total * 0x1p-149;
  }

  int64_t words[kWords] = {};  // NOLINT(modernize-avoid-c-arrays): device code cannot use std::array.
};

}  // namespace fsdp::kernels
