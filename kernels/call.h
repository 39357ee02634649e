// The contract between an operation's front end and the back ends. A call is a plain struct of one kernel's arguments,
// checked and resolved to addresses. These members describe the kernel, and only the first is needed:
//
//   kName                   A unique name, by which a back end finds the kernel and a timeline shows it.
//   flops()                 The FLOPs of its matmuls. A timeline counts such a call as Activity::kMatmul.
//   kActivity               What a timeline counts it as otherwise. The default is Activity::kKernels.
//   cpu_workspace(context)  The bytes of scratch memory that it takes on the CPU. The default is none.
//   cuda_workspace()        The same for a GPU.
#pragma once

#include "fsdp/core/dtype.h"
#include "kernels/types.h"
#include "runtime/arithmetic.h"
#include "runtime/work.h"

namespace fsdp::kernels::cpu {
struct Context;
}

namespace fsdp::kernels::call {

/// An input holds fp32, bf16 or fp16, aligned to the size of an element only. It is null if it is optional and was left
/// out, or if it has no elements.
struct In {
  const void* data = nullptr;
  DType dtype = DType::kFloat32;
};

/// With `add`, the result is added to what is there in fp32 and rounded once. Without it, what is there is not read.
struct Out {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  bool add = false;
};

/// The calls of one operation. Every back end must have a kernel for each.
template <class... Calls>
struct List {};

}  // namespace fsdp::kernels::call
