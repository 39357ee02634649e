// What the front ends of all operations share. Each checks its arguments, enqueues, and returns; outputs come first.
//
// Unless a comment says otherwise, tensors are fp32, bf16 or fp16 and arithmetic is fp32. The activations and
// parameters of one call share a dtype, and a parameter's gradient has that dtype or fp32. A tensor is seen as a
// matrix of Shape::rows() by Shape::columns(). Every kernel takes empty tensors: a sum over nothing is zero.
// An element-wise result does not depend on its position. The same arguments give the same bits every time, except in
// attention_backward on a GPU that was not asked to be deterministic.
#pragma once

#include "kernels/backend.h"
#include "kernels/types.h"
#include "runtime/tensor.h"

namespace fsdp::kernels {

/// A tensor to write, and whether to replace its contents or add to them.
struct Output {
  Output() = default;
  Output(Tensor to, Write how = Write::kOverwrite)  // NOLINT(google-explicit-constructor)
      : tensor(std::move(to)), write(how) {}

  Tensor tensor;
  Write write = Write::kOverwrite;
};

}  // namespace fsdp::kernels
