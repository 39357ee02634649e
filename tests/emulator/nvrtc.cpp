// Stands in for kernels/cuda/nvrtc.cpp. The stand-ins for cuDNN compile nothing, so there is nothing to load.
#include "kernels/cuda/nvrtc.h"

void fsdp::kernels::cuda::load_nvrtc() {}
