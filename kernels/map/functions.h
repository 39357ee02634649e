// The functions that the map kernel applies. math-inl.h has their formulas.
#pragma once

#include <cstdint>

namespace fsdp::kernels {

enum class Function : uint8_t {
  // Functions of a.
  kIdentity,
  kAbs,
  kSquare,
  kSqrt,
  kRsqrt,
  kExp,
  kExpm1,
  kLog,
  kLog1p,
  kSin,
  kCos,
  kTanh,
  kSigmoid,
  kLogSigmoid,
  kSilu,
  kSoftplus,
  kSign,
  kFloor,
  kRound,
  // Functions of a and b.
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kPower,
  kMaximum,
  kMinimum,
  // Comparisons of a and b, which give 0 or 1.
  kLess,
  kLessEqual,
  kEqual,
  kNotEqual,
  // This gives a where c is not 0, and b elsewhere.
  kWhere,
};

constexpr bool is_comparison(Function function) {
  return function >= Function::kLess && function <= Function::kNotEqual;
}

/// The operand that a gradient is for.
enum class Side : uint8_t { kA, kB };

}  // namespace fsdp::kernels
