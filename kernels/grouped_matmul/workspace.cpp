#include "kernels/grouped_matmul/workspace.h"

#include "kernels/cpu/context.h"

namespace fsdp::kernels {

cpu::GroupedPlan::GroupedPlan(const call::GroupedMatmul& call)
    : tiles(call.tiles(kSide)), cost(ceil_div(call.rows * call.inputs * call.outputs, tiles * kMostLanes)) {
  using enum call::GroupedMatmul::Pass;
  const bool of_weights = call.pass == kWeight;
  const bool crowded = call.inputs % kCrowdedStride == 0 || (of_weights && call.outputs % kCrowdedStride == 0);
  staged = call.a.dtype != DType::kFloat32 || (call.pass != kForward && crowded);
  if (!staged) return;
  const int64_t m = std::min(of_weights ? call.outputs : call.rows, kSide);
  const int64_t n = std::min(call.c_stride(), kSide);
  const int64_t k = of_weights ? call.rows : call.a_stride();
  a_floats = widened_floats(m, k);
  b_floats = widened_floats(k, n);
  c_floats = round_up(m * n, kCacheLineFloats);
}

int64_t call::GroupedMatmul::cpu_workspace(const cpu::Context& context) const {
  const cpu::GroupedPlan plan(*this);
  return context.workers(plan.tiles, plan.cost) * plan.floats_per_thread() * kFloatBytes;
}

}  // namespace fsdp::kernels
