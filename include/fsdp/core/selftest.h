#pragma once

#include <string>

#include "fsdp/core/dtype.h"

namespace fsdp {

/// The result of checking one operation in one dtype. All ranks get the same verdict and error.
struct SelftestResult {
  enum class Verdict : uint8_t {
    kPassed,
    kWrong,    // The error is past the dtype's tolerance.
    kRefused,  // The operation threw on some rank.
    kSkipped,  // The build lacks a library that the operation needs. It then has one result, for all dtypes.
  };

  std::string operation;
  DType dtype = DType::kFloat32;
  Verdict verdict = Verdict::kPassed;
  std::string reason;  // It says why the operation was refused or skipped.
  double error = 0;    // The largest difference from the reference, over the reference's largest magnitude.
  // This rank's rate is in FLOPs for matmuls, attention and convolution, and in bytes for the rest. The other is 0.
  double flops_per_second = 0;
  double bytes_per_second = 0;
};

}  // namespace fsdp
