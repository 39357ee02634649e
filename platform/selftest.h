// Checks that a machine computes what the CPU does, before anyone trains on it.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "fsdp/core/dtype.h"

namespace fsdp {

class Backend;
class Communicator;

struct SelftestSettings {
  int64_t rows = 512;  // It sets the size of every check.
  int repeats = 10;    // An operation is timed over this many runs.
  int threads = 1;     // The CPU computes the reference on this many threads.
};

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

/// Compares each kernel, and with two ranks or more each collective, with the CPU's in fp32, and times it. `report`
/// hears of each result as soon as it is known. Every rank must call this.
std::vector<SelftestResult> run_selftest(Backend& backend, Communicator& ranks, const SelftestSettings& settings,
                                         const std::function<void(const SelftestResult&)>& report = {});

}  // namespace fsdp
