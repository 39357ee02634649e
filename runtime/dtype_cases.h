// Code that dispatches on a dtype does so with a switch that has no default. A new DType then fails to compile wherever
// it needs attention.
#pragma once

#include <string_view>

#include "fsdp/core/dtype.h"

/// The case labels of the dtypes that are only stored and sent. A new one of that kind belongs here.
#define FSDP_CASE_NOT_COMPUTE_TYPES \
  case DType::kFloat64:             \
  case DType::kInt64:               \
  case DType::kInt32:               \
  case DType::kInt16:               \
  case DType::kInt8:                \
  case DType::kUInt8:               \
  case DType::kBool

namespace fsdp {

/// Throws an Error that says that `user` does not take this dtype.
[[noreturn]] void refuse_dtype(std::string_view user, DType dtype);

}  // namespace fsdp
