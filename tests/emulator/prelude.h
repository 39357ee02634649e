// Included before every .cu file that the host compiler builds: what nvcc would have built in.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <math.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <tuple>
#include <type_traits>
#include <utility>

#include "tests/emulator/kernel.h"

// NOLINTBEGIN(bugprone-reserved-identifier,bugprone-sizeof-expression,readability-identifier-naming): NVIDIA's names.

// CUDA's headers define __global__, __device__ and __host__ away for a host compiler. A block runs on one host thread.
#undef __shared__
#define __shared__ thread_local
#undef __launch_bounds__
#define __launch_bounds__(...)

namespace fsdp::emulator {

template <class... Parameters>
class BoundKernel final : public Kernel {
 public:
  template <size_t... kIndices>
  BoundKernel(void (*function)(Parameters...), [[maybe_unused]] void** arguments, std::index_sequence<kIndices...>)
      : function_(function), arguments_(*static_cast<Parameters*>(arguments[kIndices])...) {
    static_assert((std::is_trivially_copyable_v<Parameters> && ...), "a launch copies its arguments as bytes");
    static_assert((sizeof(Parameters) + ... + 0) <= 4096, "a kernel's arguments are limited to 4 KiB");
    (translate_argument(std::as_writable_bytes(std::span(&std::get<kIndices>(arguments_), 1)),
                        std::is_pointer_v<Parameters>),
     ...);
  }

  const void* address() const override { return reinterpret_cast<const void*>(function_); }
  void run() const override { std::apply(function_, arguments_); }

 private:
  void (*function_)(Parameters...);
  std::tuple<Parameters...> arguments_;
};

/// `source` counts from the start of this lane's group of `width`. Outside the group, a lane reads itself.
template <class T>
T shuffle_in_group(unsigned mask, T value, unsigned source, unsigned width) {
  static_assert(sizeof(T) <= sizeof(uint64_t) && !std::is_pointer_v<T>);
  const unsigned lane = this_lane();
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = shuffle(mask, bits, source < width ? lane / width * width + source : lane);
  std::memcpy(static_cast<void*>(&value), &bits, sizeof value);
  return value;
}

}  // namespace fsdp::emulator

/// More specialised than the template in cuda_runtime.h, so chosen instead of it.
template <class... Parameters>
cudaError_t cudaLaunchKernel(void (*function)(Parameters...), dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t stream) {
  using Bound = fsdp::emulator::BoundKernel<Parameters...>;
  fsdp::emulator::launch_kernel(std::make_unique<Bound>(function, arguments, std::index_sequence_for<Parameters...>()),
                                grid, block, shared_bytes, stream);
  return cudaSuccess;
}

inline constexpr int warpSize = fsdp::emulator::kWarpSize;

inline void __syncthreads(int line = __builtin_LINE()) { fsdp::emulator::synchronize_block(line); }
inline void __syncwarp(unsigned mask = ~0U) { fsdp::emulator::synchronize_warp(mask); }
inline unsigned __ballot_sync(unsigned mask, int predicate) { return fsdp::emulator::ballot(mask, predicate != 0); }

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = warpSize) {
  return fsdp::emulator::shuffle_in_group(mask, value, source & (width - 1), width);
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int flip, int width = warpSize) {
  return fsdp::emulator::shuffle_in_group(mask, value, (fsdp::emulator::this_lane() % width) ^ flip, width);
}
template <class T>
T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = warpSize) {
  return fsdp::emulator::shuffle_in_group(mask, value, fsdp::emulator::this_lane() % width + delta, width);
}
template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = warpSize) {
  return fsdp::emulator::shuffle_in_group(mask, value, fsdp::emulator::this_lane() % width - delta, width);
}

// One thread of a GPU runs at a time.
template <class T>
T atomicAdd(T* address, std::type_identity_t<T> value) {
  return std::exchange(*address, *address + value);
}
template <class T>
T atomicMax(T* address, std::type_identity_t<T> value) {
  return std::exchange(*address, std::max(*address, value));
}

template <class T>
void __stwb(T* address, T value) {
  *address = value;
}

using std::max;
using std::min;

// The C library declares the first two names for itself.
#define __expf expf
#define __logf logf
inline int __popc(unsigned bits) { return std::popcount(bits); }
inline float __fadd_rn(float x, float y) { return x + y; }
inline float __fmul_rn(float x, float y) { return x * y; }
inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float x) { return std::bit_cast<unsigned>(x); }

// NOLINTEND(bugprone-reserved-identifier,bugprone-sizeof-expression,readability-identifier-naming)
