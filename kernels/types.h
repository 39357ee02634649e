// The vocabulary that kernels share with their callers.
#pragma once

#include <cstdint>

#include "fsdp/core/operations.h"
#include "fsdp/core/update_rules.h"

namespace fsdp::kernels {

enum class Write : uint8_t { kOverwrite, kAdd };

/// Element i of a random sequence depends on the key and i alone, so each rank can fill its own part.
struct Random {
  enum class Distribution : uint8_t { kNormal, kUniform };
  Distribution distribution = Distribution::kNormal;
  float scale = 1;  // The standard deviation, or the bound of (-scale, scale).
  uint64_t key = 0;
};

/// Which elements of a matrix to drop. The choice depends on the key, the column and `first_row` plus the row, so
/// backward draws it again instead of storing it, and it does not matter how rows are split into batches.
struct DropoutMask {
  float probability = 0;  // It is in [0, 1). What is kept is scaled by 1 / (1 - probability).
  uint64_t key = 0;
  int64_t first_row = 0;
};

/// The root of the sum of squares, the sum of magnitudes, or the largest magnitude.
enum class Norm : uint8_t { kTwo, kOne, kMax };

/// A norm's terms are summed in fp32 in blocks of this many elements, and the blocks' sums are then added exactly.
inline constexpr int64_t kSumBlock = 128;

}  // namespace fsdp::kernels
