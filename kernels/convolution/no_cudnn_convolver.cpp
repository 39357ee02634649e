#include "kernels/convolution/cuda_convolver.h"
#include "kernels/not_built.h"

namespace fsdp::kernels::cuda {

struct Convolver::State {};

Convolver::Convolver() = default;

Convolver::~Convolver() = default;

void Convolver::convolve(const Queue& /*queue*/, const call::Convolution& /*c*/) {
  throw NotBuilt(
      "convolution on a GPU needs cuDNN, which this build lacks. Install cuDNN 9 and build again, with CUDNN_ROOT set "
      "if CMake does not find it, or use --device cpu");
}

}  // namespace fsdp::kernels::cuda
