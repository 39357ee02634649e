// cuBLAS wants each group's size on the host, which would have to wait for it. So these kernels multiply by themselves,
// and each block looks up its rows in the offsets.
#include "kernels/cuda/rows.cuh"
#include "kernels/cuda/run.h"
#include "kernels/grouped_matmul/calls.h"
#include "kernels/grouped_matmul/cuda_tile.cuh"

namespace fsdp::kernels::cuda {
namespace grouped {
namespace {

using Pass = call::GroupedMatmul::Pass;

/// Two stages, each with a panel of a and one of b. At the end it holds kWarpRows of the sums instead. At 40 KiB, two
/// blocks share a multiprocessor, and one computes while the other waits.
FSDP_DEVICE std::byte* shared_memory() {
  struct alignas(128) Stages {
    std::array<std::byte, 4 * kPanelBytes> bytes;
  };
  static_assert(sizeof(float) * kWarpRows * kSumsStride <= sizeof(Stages));
  __shared__ Stages stages;
  return stages.bytes.data();
}

/// The block writes sums from shared memory to so many rows and columns of c, from `offset` on, in whole packs.
template <class T>
FSDP_DEVICE void write_sums(const call::GroupedMatmul& c, int64_t offset, int rows, int columns) {
  constexpr int kPacksAcross = kSide / kWidth<T>;
  const int column = static_cast<int>(threadIdx.x) % kPacksAcross * kWidth<T>;
  if (column >= columns) return;
#pragma unroll 1
  for (int row = static_cast<int>(threadIdx.x) / kPacksAcross; row < rows; row += kThreads / kPacksAcross) {
    const float* sums = reinterpret_cast<const float*>(shared_memory()) + row * kSumsStride + column;
    const auto pack = *reinterpret_cast<const Pack<float, kWidth<T>>*>(sums);
    store(c.c, offset + row * c.c_stride() + column, columns - column, widen(pack));
  }
}

template <class T, Pass kPass>
FSDP_KERNEL multiply_tiles(call::GroupedMatmul c) {
  c.pass = kPass;  // The compiler then drops the other passes' branches.
  const call::GroupedMatmul::Tile tile = c.tile(blockIdx.x, kSide);
  if (tile.m <= 0 || (tile.k == 0 && c.c.add)) return;
  const auto m = static_cast<int>(tile.m), n = static_cast<int>(tile.n), k = static_cast<int>(tile.k);
  const int warp = static_cast<int>(threadIdx.x) / kLanes;
  const int row = warp / (kSide / kWarpColumns) * kWarpRows;
  const int column = warp % (kSide / kWarpColumns) * kWarpColumns;
  const auto panel = [](int index) { return reinterpret_cast<T*>(shared_memory() + index * kPanelBytes); };
  using A = Panel<T, kPass != Pass::kWeight>;
  using B = Panel<T, kPass == Pass::kForward>;

  // Each round fetches one stage while it multiplies the other, and the first only fetches. The barrier says both that
  // the last round's panels have arrived, and that no warp still reads those that this round replaces.
  WarpSums<T> sums;
  const T *a = as<T>(c.a) + tile.a, *b = as<T>(c.b) + tile.b;
  const auto a_stride = static_cast<int>(c.a_stride()), b_stride = static_cast<int>(c.b_stride());
  for (int left = k, next = 0; left > -kDepth<T>; left -= kDepth<T>, next ^= 2) {
    __pipeline_wait_prior(0);
    __syncthreads();
    if (left > 0) {
      A{panel(next)}.fetch(a, a_stride, m, left);
      B{panel(next + 1)}.fetch(b, b_stride, n, left);
      __pipeline_commit();
      a += A::step(a_stride);
      b += B::step(b_stride);
    }
    if (left < k && row < m && column < n) sums.add(A{panel(next ^ 2)}, B{panel((next ^ 2) + 1)}, row, column);
  }

#pragma unroll 1
  for (int band = 0; band < m; band += kWarpRows) {
    __syncthreads();
    if (row == band) sums.store(reinterpret_cast<float*>(shared_memory()) + column);
    __syncthreads();
    write_sums<T>(c, tile.c + band * c.c_stride(), min(m - band, kWarpRows), n);
  }
}

template <Pass kPass>
auto kernels_of() {
  using Kernel = decltype(&multiply_tiles<float, kPass>);
  return ByType<Kernel>{multiply_tiles<float, kPass>, multiply_tiles<__nv_bfloat16, kPass>,
                        multiply_tiles<__half, kPass>};
}

/// The forward pass with a warp for each element of y. In decoding, tiles would be too few to keep memory busy.
template <class T>
FSDP_KERNEL multiply_few_rows(call::GroupedMatmul c) {
  const int64_t element = thread_index() / kLanes;
  const int64_t row = element / c.outputs;
  if (row >= c.rows) return;
  const int64_t group = c.last_group([&](int64_t each) { return c.offsets[each] <= row; });
  const T* weights = as<T>(c.b) + (group * c.outputs + element - row * c.outputs) * c.inputs;
  const float sum = warp_dot_product(as<T>(c.a) + row * c.inputs, weights, c.inputs);
  if (threadIdx.x % kLanes == 0) store_element(c.c, element, sum);
}

}  // namespace
}  // namespace grouped

void run(const Queue& queue, const call::GroupedMatmul& c) {
  using enum call::GroupedMatmul::Pass;
  if (c.pass == kForward && c.rows <= c.groups) {
    return launch_threads(FSDP_BY_TYPE(grouped::multiply_few_rows)[c.a.dtype], c.rows * c.outputs * kLanes, queue, c);
  }
  const auto kernels = c.pass == kForward ? grouped::kernels_of<kForward>()
                       : c.pass == kInput ? grouped::kernels_of<kInput>()
                                          : grouped::kernels_of<kWeight>();
  launch(kernels[c.a.dtype], static_cast<unsigned>(c.tiles(grouped::kSide)), kThreads, queue, c);
}

void load_grouped_matmul(KernelTable& table) {
  using enum call::GroupedMatmul::Pass;
  add_kernels(table, call::GroupedMatmulCalls());
  preload(grouped::kernels_of<kForward>(), grouped::kernels_of<kInput>(), grouped::kernels_of<kWeight>(),
          FSDP_BY_TYPE(grouped::multiply_few_rows));
}

}  // namespace fsdp::kernels::cuda
