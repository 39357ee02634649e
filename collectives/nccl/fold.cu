#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>

#include "collectives/nccl/fold.h"
#include "kernels/cuda/pack.cuh"
#include "runtime/arithmetic.h"
#include "runtime/dtype_cases.h"

namespace fsdp {
namespace {

namespace gpu = kernels::cuda;
using gpu::kThreads;

constexpr int kBlocksPerMultiprocessor = 8;

template <class Total>
FSDP_DEVICE Total add_scaled(Total total, Total value, float factor) {
  if constexpr (std::is_same_v<Total, float>) {
    return __fadd_rn(total, __fmul_rn(value, factor));
  } else if constexpr (std::is_integral_v<Total>) {
    using Wrapping = std::make_unsigned_t<Total>;
    return static_cast<Total>(static_cast<Wrapping>(total) + static_cast<Wrapping>(value));
  } else {
    return total + value;
  }
}

/// Takes one rank's value into the total of the ranks before it.
template <class Total>
FSDP_DEVICE Total combine(Total total, Total value, int rank, Reduction reduction, float factor) {
  if (reduction == Reduction::kSum) return add_scaled(total, value, factor);
  return rank == 0 || value > total || value != value ? value : total;
}

template <class Part>
FSDP_DEVICE const Part* part_of(const RankParts& parts, int rank) {
  return reinterpret_cast<const Part*>(rank == parts.own_rank ? parts.own : parts.first + rank * parts.stride_bytes);
}

/// Folds fp32, bf16 or fp16 in fp32. A thread reads 16 bytes of each part at a time.
template <class Result, class Part>
FSDP_KERNEL fold_packs(Result* result, int64_t numel, RankParts parts, Reduction reduction,
                       ReduceScatterOptions options) {
  constexpr int kCount = gpu::kWidth<Part>;
  const int64_t step = int64_t{gridDim.x} * kThreads * kCount;
  for (int64_t first = gpu::thread_index() * kCount; first < numel; first += step) {
    const int64_t left = numel - first;
    gpu::Floats<kCount> totals{};
    if (options.add) totals = gpu::widen(gpu::load<Result, kCount>(result + first, left));
    for (int rank = 0; rank < parts.count; ++rank) {
      const auto values = gpu::load(part_of<Part>(parts, rank) + first, left);
      gpu::unroll<kCount>([&](int i) { totals[i] = combine(totals[i], values[i], rank, reduction, options.factor); });
    }
    gpu::store(result + first, left, totals);
  }
}

/// Folds integers or fp64, which carry only statistics and exact sums, one element at a time.
template <class T>
FSDP_KERNEL fold_scalars(T* result, int64_t numel, RankParts parts, Reduction reduction, ReduceScatterOptions options) {
  for (int64_t i = gpu::thread_index(); i < numel; i += int64_t{gridDim.x} * kThreads) {
    T total = options.add ? result[i] : T{0};
    for (int rank = 0; rank < parts.count; ++rank) {
      total = combine(total, part_of<T>(parts, rank)[i], rank, reduction, options.factor);
    }
    result[i] = total;
  }
}

/// Calls `use` with the kernel for these types.
template <class Use>
void with_kernel(DType parts, bool widen, const Use& use) {
  switch (parts) {
    case DType::kFloat32: return use(fold_packs<float, float>);
    case DType::kBFloat16:
      return widen ? use(fold_packs<float, nv_bfloat16>) : use(fold_packs<nv_bfloat16, nv_bfloat16>);
    case DType::kFloat16: return widen ? use(fold_packs<float, half>) : use(fold_packs<half, half>);
    case DType::kFloat64: return use(fold_scalars<double>);
    case DType::kInt64: return use(fold_scalars<int64_t>);
    case DType::kInt32: return use(fold_scalars<int32_t>);
    case DType::kUInt8: return use(fold_scalars<uint8_t>);
    case DType::kInt16:
    case DType::kInt8:
    case DType::kBool: break;
  }
  refuse_dtype("a reduction", parts);
}

template <class Result>
using Kernel = void (*)(Result*, int64_t, RankParts, Reduction, ReduceScatterOptions);

}  // namespace

void fold(CudaDevice& device, Stream& stream, const Elements& result, const RankParts& parts, Reduction reduction,
          const ReduceScatterOptions& options) {
  device.activate();
  const int64_t per_thread = is_compute_type(parts.dtype) ? gpu::kAccessBytes / size_of(parts.dtype) : 1;
  const auto blocks = static_cast<unsigned>(std::min<int64_t>(ceil_div(result.numel, kThreads * per_thread),
                                                              kBlocksPerMultiprocessor * device.multiprocessors()));
  with_kernel(parts.dtype, result.dtype == DType::kFloat32, [&]<class Result>(Kernel<Result> kernel) {
    launch(kernel, blocks, kThreads, native(stream), reinterpret_cast<Result*>(result.data), result.numel, parts,
           reduction, options);
  });
}

void preload_fold() {
  const auto load = [](auto kernel) { gpu::preload(kernel); };
  using enum DType;
  for (const DType parts : {kFloat32, kBFloat16, kFloat16, kFloat64, kInt64, kInt32, kUInt8}) {
    for (const bool widen : {false, true}) with_kernel(parts, widen, load);
  }
}

}  // namespace fsdp
