// A convolution as one matmul, for the last stages of a network, where a large weight meets few pixels. It
// reads the weight as it lies, which oneDNN would spend longer reordering than multiplying.
#pragma once

#include "kernels/convolution/cpu_plan.h"

namespace fsdp::kernels::cpu {

/// Returns the most images of this shape that are unfolded, which may be 0. oneDNN is faster on more.
int64_t most_unfolded_images(const call::ConvolutionShape& shape);

/// Returns null for a shape that oneDNN does faster.
std::unique_ptr<ConvolutionPlan> try_unfolded_plan(const call::ConvolutionShape& shape, call::Convolution::Pass pass,
                                                   const Context& context);

}  // namespace fsdp::kernels::cpu
