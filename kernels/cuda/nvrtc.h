// cuDNN compiles some of its attention and convolution kernels at run time, with NVRTC.
#pragma once

namespace fsdp::kernels::cuda {

/// Makes NVRTC ready for cuDNN, once in a process. Throws if NVRTC then cannot compile a kernel. It needs no GPU.
void load_nvrtc();

}  // namespace fsdp::kernels::cuda
