#include "kernels/cpu/onednn_module.h"

namespace fsdp::kernels::cpu {

extern "C" constinit const OneDnnModule fsdp_onednn{multiply, has_bf16_matmul, try_multiply_as, plan_convolution};

}  // namespace fsdp::kernels::cpu
