#include "kernels/cpu/workspace.h"

#include "kernels/axis/calls.h"
#include "kernels/cpu/context.h"

namespace fsdp::kernels::call {

int64_t SumAlong::cuda_workspace() const {
  if (segments() == 1) return 0;
  return in_blocks({lines.count() * segments() * kFloatBytes, later_passes(nullptr).cuda_workspace()});
}

int64_t SumAlong::cpu_workspace(const cpu::Context& /*context*/) const { return cuda_workspace(); }

int64_t TopK::cpu_workspace(const cpu::Context& context) const {
  return context.workers(lines.count(), lines.length) * k * int64_t{sizeof(uint64_t)};
}

}  // namespace fsdp::kernels::call
