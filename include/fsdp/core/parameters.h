#pragma once

#include <optional>

#include "fsdp/core/dtype.h"

namespace fsdp {

/// A parameter's first values. Random ones depend on the seed, the parameter's name and the element, and on nothing
/// else: not on the number of ranks, nor on how the model is divided into units.
struct Init {
  enum class Kind : uint8_t { kConstant, kNormal, kUniform };

  static Init constant(float value) { return {Kind::kConstant, value}; }
  static Init normal(float deviation) { return {Kind::kNormal, deviation}; }
  static Init uniform(float bound) { return {Kind::kUniform, bound}; }

  Kind kind = Kind::kConstant;
  float value = 0;
};

/// How a frozen parameter is sharded, offloaded and gathered. One that trains always has fp32 master weights.
enum class WeightFormat : uint8_t { kFloat32, kBFloat16, kFloat16, kNf4 };

std::string_view to_string(WeightFormat format);

/// Each is fp32, bf16 or fp16. Master weights and their gradients are fp32 whatever these are.
struct Precision {
  DType parameters = DType::kFloat32;  // As gathered and computed with.
  DType reduce = DType::kFloat32;      // Of gradients, as they travel between ranks.
  std::optional<DType> buffers{};      // By default fp32: statistics and tables lose too much in a half type.
};

}  // namespace fsdp
