#pragma once

#include "kernels/call.h"

namespace fsdp::kernels::call {

struct AttentionShape {
  FSDP_HOST_DEVICE int64_t groups() const { return heads / group_size; }
  /// Elements for each token in qkv.
  FSDP_HOST_DEVICE int64_t packed_width() const { return (heads + 2 * groups()) * head_size; }
  /// The FLOPs of one matmul, over the half of the scores that is not masked.
  double matmul_flops() const {
    return static_cast<double>(batch * heads * length * head_size) * static_cast<double>(length + 1);
  }

  int64_t batch, length, heads, head_size;
  int64_t group_size = 1;  // The query heads that share a key and a value.
};

struct Attention {
  static constexpr const char* kName = "attention";
  double flops() const { return 2 * shape.matmul_flops(); }
  int64_t cpu_workspace(const cpu::Context& context) const;
  int64_t cuda_workspace() const;

  Out y;
  float* log_sum_exp;
  In qkv;
  AttentionShape shape;
  DropoutMask mask;
};

struct AttentionBackward {
  static constexpr const char* kName = "attention_backward";
  double flops() const { return 5 * shape.matmul_flops(); }
  int64_t cpu_workspace(const cpu::Context& context) const;
  int64_t cuda_workspace() const;

  Out dqkv;  // Never added to.
  In dy, y, qkv;
  const float* log_sum_exp;
  AttentionShape shape;
  DropoutMask mask;
};

using AttentionCalls = List<Attention, AttentionBackward>;

}  // namespace fsdp::kernels::call
