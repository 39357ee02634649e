#include "kernels/embedding/workspace.h"

#include "kernels/cuda/workspace.h"

namespace fsdp::kernels::call {

int64_t EmbeddingBackward::cpu_workspace(const cpu::Context& /*context*/) const {
  return count * 2 * int64_t{sizeof(int64_t)};
}

int64_t EmbeddingBackward::cuda_workspace() const {
  const int64_t tokens = count * int64_t{sizeof(uint64_t)};
  return in_blocks({tokens, tokens, ceil_div(count, cuda::kSpan) * columns * kFloatBytes});
}

}  // namespace fsdp::kernels::call
