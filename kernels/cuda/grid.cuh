// Choosing a kernel for a dtype, and giving each thread its place.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <array>

#include "fsdp/core/dtype.h"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/workspace.h"
#include "runtime/arithmetic.h"
#include "runtime/dtype_cases.h"

namespace fsdp::kernels::cuda {

inline constexpr int kWarps = kThreads / kLanes;

// Unless told how many blocks must be resident, ptxas may spill registers to fit one more.
#define FSDP_KERNEL __global__ __launch_bounds__(kThreads, 2) void
#define FSDP_DEVICE __device__ inline __attribute__((always_inline))

/// The instances of a kernel template.
template <class Kernel>
struct ByType {
  Kernel operator[](DType dtype) const {
    switch (dtype) {
      case DType::kFloat32: return fp32;
      case DType::kBFloat16: return bf16;
      case DType::kFloat16:
        return fp16;
      FSDP_CASE_NOT_COMPUTE_TYPES:
        break;
    }
    refuse_dtype("a GPU's kernel", dtype);
  }

  Kernel fp32, bf16, fp16;
};

// Any further arguments follow the type in the template's list.
// NOLINTBEGIN(bugprone-macro-parentheses): the name of a template takes none.
#define FSDP_BY_TYPE(kernel, ...)                                                    \
  (ByType<decltype(&kernel<float>)>{kernel<float __VA_OPT__(, __VA_ARGS__)>,         \
                                    kernel<__nv_bfloat16 __VA_OPT__(, __VA_ARGS__)>, \
                                    kernel<__half __VA_OPT__(, __VA_ARGS__)>})
// NOLINTEND(bugprone-macro-parentheses)

/// Asking about a kernel loads it.
template <class... Parameters>
void preload_one(void (*kernel)(Parameters...)) {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(kernel)),
        "loading kernels, which must be built with this GPU among CMAKE_CUDA_ARCHITECTURES,");
}

template <class Kernel>
void preload_one(const ByType<Kernel>& kernels) {
  preload_one(kernels.fp32);
  preload_one(kernels.bf16);
  preload_one(kernels.fp16);
}

template <class... Kernels>
void preload(Kernels... kernels) {
  (preload_one(kernels), ...);
}

/// Launches at least `threads` threads, which thread_index() numbers.
template <class Kernel, class... Arguments>
void launch_threads(Kernel kernel, int64_t threads, cudaStream_t stream, const Arguments&... arguments) {
  launch(kernel, static_cast<unsigned>(ceil_div(threads, kThreads)), kThreads, stream, arguments...);
}

FSDP_DEVICE int64_t thread_index() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }

/// A thread's place when the rows of a matrix are cut into pieces, with a thread for each piece.
struct Place {
  int64_t row, column;
  int64_t offset;  // It counts from the start of the matrix.
  int64_t left;    // It counts the elements from here to the end of the row.
};

/// The last block's spare threads get rows past the end.
FSDP_DEVICE Place place_in_matrix(int64_t columns, int width) {
  const int64_t pieces = ceil_div(columns, width);
  const int64_t row = thread_index() / pieces;
  const int64_t column = (thread_index() - row * pieces) * width;
  return {row, column, row * columns + column, columns - column};
}

}  // namespace fsdp::kernels::cuda
