// What the prelude needs from the emulator.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

// The model spares each use a call into the dynamic linker.
#define FSDP_BUILT_IN __attribute__((tls_model("initial-exec"))) extern constinit thread_local
FSDP_BUILT_IN uint3 threadIdx, blockIdx;
FSDP_BUILT_IN dim3 blockDim, gridDim;
#undef FSDP_BUILT_IN

namespace fsdp::emulator {

inline constexpr unsigned kWarpSize = 32;

/// A kernel with a copy of its arguments.
class Kernel {
 public:
  virtual ~Kernel() = default;
  virtual const void* address() const = 0;
  /// Runs the thread that threadIdx and blockIdx name.
  virtual void run() const = 0;
};

/// Makes the device addresses in a copied argument usable. If it is itself a pointer, it must be null or such an
/// address.
void translate_argument(std::span<std::byte> argument, bool is_pointer);
void launch_kernel(std::unique_ptr<const Kernel> kernel, dim3 grid, dim3 block, size_t shared_bytes,
                   cudaStream_t stream);

/// `line` tells one barrier from another.
void synchronize_block(int line);

void synchronize_warp(unsigned mask);
/// Reading a lane that takes no part is undefined on a GPU, and gives poison here.
uint64_t shuffle(unsigned mask, uint64_t value, unsigned source_lane);
unsigned ballot(unsigned mask, bool predicate);
unsigned this_lane();

/// A thread's copies to shared memory arrive as late as they may. Until then, their destinations hold poison.
void start_copy(void* to, const void* from, size_t bytes);
/// Ends a batch of copies.
void commit_copies();
/// Makes the copies of all but the last `batches` arrive.
void finish_copies(size_t batches);

}  // namespace fsdp::emulator
