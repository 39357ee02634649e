#pragma once

#include <cstdint>

#include "fsdp/core/dtype.h"

namespace fsdp {

/// How fp32 weights become bf16 or fp16. Tuning moves most weights by less than half the gap between two bf16 values,
/// so rounding to the nearest puts them back where they started. Stochastic rounding keeps the move on average. Its
/// random numbers follow from a tensor's name and an element's index, so an export is the same on every call.
enum class Rounding : uint8_t { kStochastic, kNearest };

struct ExportOptions {
  DType dtype = DType::kFloat32;  // Floating tensors are written as fp32, bf16 or fp16.
  /// Past this, the weights are split into numbered files with an index. A larger tensor gets a file of its own.
  int64_t max_file_bytes = int64_t{5} << 30;
  Rounding rounding = Rounding::kStochastic;
};

}  // namespace fsdp
