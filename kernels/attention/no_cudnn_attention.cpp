#include "kernels/attention/cuda_fused.h"

namespace fsdp::kernels::cuda {

std::unique_ptr<FusedAttention> make_fused_attention() { return nullptr; }

}  // namespace fsdp::kernels::cuda
