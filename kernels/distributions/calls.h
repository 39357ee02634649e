#pragma once

#include "kernels/call.h"

namespace fsdp::kernels::call {

struct LogSoftmax {
  static constexpr const char* kName = "log_softmax";

  float* y;
  const float* x;
  const float* shift;  // Optional.
  int64_t rows, columns;
  float factor;
};

struct LogSumExpColumns {
  static constexpr const char* kName = "log_sum_exp_columns";
  int64_t cuda_workspace() const;

  float* y;
  const float* x;
  int64_t rows, columns;
  float factor;
};

struct SoftCrossEntropy {
  static constexpr const char* kName = "soft_cross_entropy";

  float* losses;
  const float* log_p;
  const float* log_q;
  int64_t rows, columns;
};

struct SoftCrossEntropyBackward {
  static constexpr const char* kName = "soft_cross_entropy_backward";

  Out dx;
  const float* log_p;
  const float* log_q;
  const float* dloss;
  int64_t numel;
  float factor;
};

using DistributionsCalls = List<LogSoftmax, LogSumExpColumns, SoftCrossEntropy, SoftCrossEntropyBackward>;

}  // namespace fsdp::kernels::call
