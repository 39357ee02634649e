#pragma once

#include <memory>

#include "kernels/convolution/calls.h"
#include "kernels/cuda/run.h"

namespace fsdp::kernels::cuda {

/// cuDNN's convolutions on the current GPU. They sum in fp32, never round inputs to TF32, give the same bits every
/// time, and are chosen by shape, never by timing. CMake picks the file that implements this.
class Convolver {
 public:
  Convolver();
  ~Convolver();

  /// The weight or its gradient is [outputs, height, width, inputs / groups]. All three tensors share a dtype, are
  /// aligned to 16 bytes, and have fewer than 2^31 elements. Throws NotBuilt in a build without cuDNN.
  void convolve(const Queue& queue, const call::Convolution& c);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace fsdp::kernels::cuda
