#pragma once

#include "kernels/call.h"
#include "kernels/sums/exact_sum.h"

namespace fsdp::kernels::call {

struct AddExactly {
  static constexpr const char* kName = "add_exactly";

  ExactSum* total;
  const float* x;
  int64_t numel;
};

struct AddToNorm {
  static constexpr const char* kName = "add_to_norm";
  static constexpr Activity kActivity = Activity::kOptimizer;

  ExactSum* total;
  const float* x;
  int64_t numel;
  Norm kind;
};

struct Total {
  static constexpr const char* kName = "total";
  static int64_t cuda_workspace() { return sizeof(ExactSum); }

  float* y;
  const float* x;
  int64_t numel;
};

struct ClipFactor {
  static constexpr const char* kName = "clip_factor";
  static constexpr Activity kActivity = Activity::kOptimizer;

  float* norm;
  float* factor;
  const ExactSum* total;
  Norm kind;
  float max_norm, loss_scale;
};

using SumsCalls = List<AddExactly, AddToNorm, Total, ClipFactor>;

}  // namespace fsdp::kernels::call
