// oneDNN's symbols have no versions, so a process can link only one release of it, and that must be its user's, or
// LibTorch's. The installed library therefore keeps the code that calls oneDNN in a module, which it loads privately at
// the first matmul or convolution. The command and the tests link that code as usual.
#pragma once

#include "kernels/convolution/cpu_plan.h"
#include "kernels/cpu/gemm.h"

namespace fsdp::kernels::cpu {

/// What the module exports, as fsdp_onednn.
struct OneDnnModule {
  decltype(cpu::multiply)* multiply;
  decltype(cpu::has_bf16_matmul)* has_bf16_matmul;
  decltype(cpu::try_multiply_as)* try_multiply_as;
  decltype(cpu::plan_convolution)* plan_convolution;
};

}  // namespace fsdp::kernels::cpu
