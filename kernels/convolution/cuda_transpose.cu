#include "kernels/convolution/cuda_transpose.h"
#include "kernels/cuda/pack.cuh"

namespace fsdp::kernels::cuda {
namespace {

/// Writes whole packs. Its reads are scattered, but only within a matrix, which the cache holds.
template <class T>
FSDP_KERNEL transpose(Transposition c) {
  const int64_t at = thread_index() * kWidth<T>;
  if (at >= c.numel) return;
  const auto element = [&](int i) {
    const uint32_t index = min(static_cast<uint32_t>(at) + i, c.numel - 1);
    const uint32_t within = index % (c.rows * c.columns);
    return static_cast<float>(as<T>(c.from)[index - within + within % c.rows * c.columns + within / c.rows]);
  };
  store(c.to, at, c.numel - at, generate<kWidth<T>>(element));
}

}  // namespace

void run(const Queue& queue, const Transposition& c) {
  launch_threads(FSDP_BY_TYPE(transpose)[c.from.dtype], packs_in(c.numel, c.from.dtype), queue, c);
}

void preload_transpose() { preload(FSDP_BY_TYPE(transpose)); }

}  // namespace fsdp::kernels::cuda
