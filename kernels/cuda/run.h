// What the CUDA back end offers to an operation's kernels, and what it asks of them.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/kernel_table.h"
#include "runtime/pool.h"

namespace fsdp {
class CudaDevice;
class LogOnce;
}  // namespace fsdp

namespace fsdp::kernels::cuda {

class AttentionRouter;
class Blas;
class Convolver;
struct Queue;

using KernelTable = BasicKernelTable<Queue>;

/// A stream of the current GPU, and the libraries that calls on it may use.
struct Queue {
  operator cudaStream_t() const;  // NOLINT(google-explicit-constructor)

  /// Returns workspace. It may be dropped once its users are enqueued, since its next user follows them on the stream.
  Block scratch(int64_t bytes) const;

  /// Enqueues the kernel of another operation. Its workspace counts as the caller's.
  template <class Call>
  void run(const Call& call) const {
    kernels.find(Call::kName)(*this, &call);
  }

  CudaDevice& device;
  Stream& stream;
  const KernelTable& kernels;
  Blas& blas;
  Convolver& convolver;
  AttentionRouter& attention;
  LogOnce& log;  // A kernel says here why it takes a slow path.
};

/// Each operation defines one of these, as load_OP. It adds the operation's kernels to the table, and preloads them:
/// CUDA would otherwise load a kernel at its first launch, which may wait for a running collective and so for other
/// ranks.
using Loader = void(KernelTable& table);

struct RunKernel {
  template <class Call>
  void operator()(const Queue& queue, const Call& call) const {
    run(queue, call);
  }
};

/// Adds `run(const Queue&, const Call&)` for each of the calls.
template <class... Calls>
void add_kernels(KernelTable& table, call::List<Calls...> calls) {
  table.add<RunKernel>(calls);
}

}  // namespace fsdp::kernels::cuda
