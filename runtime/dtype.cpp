#include "fsdp/core/dtype.h"

#include "runtime/check.h"
#include "runtime/dtype_cases.h"

namespace fsdp {

std::string_view to_string(DType dtype) {
  switch (dtype) {
    case DType::kFloat32: return "fp32";
    case DType::kBFloat16: return "bf16";
    case DType::kFloat16: return "fp16";
    case DType::kFloat64: return "fp64";
    case DType::kInt64: return "int64";
    case DType::kInt32: return "int32";
    case DType::kInt16: return "int16";
    case DType::kInt8: return "int8";
    case DType::kUInt8: return "uint8";
    case DType::kBool: return "bool";
  }
  return "unknown";
}

void refuse_dtype(std::string_view user, DType dtype) { fail("{} does not take {}", user, dtype); }

}  // namespace fsdp
