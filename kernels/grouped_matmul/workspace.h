// How the CPU's threads share a grouped matmul. It decides the workspace, and the kernel uses it too.
#pragma once

#include "kernels/cpu/workspace.h"
#include "kernels/grouped_matmul/calls.h"

namespace fsdp::kernels::cpu {

struct GroupedPlan {
  /// A tile is large enough to repay oneDNN's packing, and a large expert still gives several threads work.
  static constexpr int64_t kSide = 512;

  explicit GroupedPlan(const call::GroupedMatmul& call);

  int64_t floats_per_thread() const { return a_floats + b_floats + c_floats; }

  int64_t tiles;
  int64_t cost;  // A tile takes about as long as this many element-wise operations.
  /// Half types are staged to widen them. The backward passes also stage fp32 whose rows would crowd the cache, since
  /// oneDNN reads such small matrices in place, at half its speed.
  bool staged;
  // A thread then keeps this much of each matrix in fp32.
  int64_t a_floats = 0, b_floats = 0, c_floats = 0;
};

}  // namespace fsdp::kernels::cpu
