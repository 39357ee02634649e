#include "kernels/cuda/fused_attention.h"

namespace fsdp::kernels::cuda {

std::unique_ptr<FusedAttention> make_fused_attention() { return nullptr; }

}  // namespace fsdp::kernels::cuda
