// Kernels that work down the columns of a matrix, and sums along them in an order that its shape alone decides.
//
// A block takes up to a warp's width of packs and one band of the rows, which are dealt out in turn along its y
// dimension. So a narrow matrix leaves no lanes idle, and a thread keeps its columns, and what it knows about them.
// Where there are several bands, their sums go to workspace and are summed in the same way.
#pragma once

#include <algorithm>

#include "kernels/cuda/pack.cuh"
#include "kernels/cuda/run.h"

namespace fsdp::kernels::cuda {

/// The threads for one matrix, or for several of one shape, which for_each_matrix() then deals out.
struct ColumnGrid {
  ColumnGrid(int64_t rows, int64_t columns, DType dtype, int64_t matrices = 1);

  /// Returns the threads for a kernel that merges the results of bands, which are fp32.
  static ColumnGrid one_band(int64_t columns) { return {1, columns, DType::kFloat32}; }
  int64_t bands() const { return grid.y; }

  dim3 grid, block;
};

template <class... Parameters>
void launch_columns(void (*kernel)(Parameters...), const ColumnGrid& threads, cudaStream_t stream,
                    std::type_identity_t<Parameters>... arguments) {
  launch(kernel, threads.grid, threads.block, stream, arguments...);
}

/// The output of a kernel that sums columns, from before its launch until finish(). kernels/sum_rows implements it.
class ColumnSums {
 public:
  /// `y` may be null, and otherwise has a row for each matrix. `dtype` is that of the matrices.
  ColumnSums(const Queue& queue, const call::Out& y, int64_t rows, int64_t columns, DType dtype, int64_t matrices = 1);

  const ColumnGrid& threads() const { return threads_; }
  /// Returns what the kernel gives to store_column_sums.
  call::Out target() const { return bands_.data() != nullptr ? call::Out{bands_.data()} : y_; }
  void finish() const;

 private:
  const Queue& queue_;
  call::Out y_;
  int64_t numel_;
  ColumnGrid threads_;
  Block bands_;
};

template <class T>
FSDP_DEVICE int64_t first_column() {
  return (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) * kWidth<T>;
}

/// This thread's columns of a row of any dtype, in a kernel for matrices of T.
template <class T>
FSDP_DEVICE Floats<kWidth<T>> load_columns(const call::In& row, int64_t columns) {
  return with_type(row, [&](const auto* data) {
    using Element = std::remove_cvref_t<decltype(*data)>;
    return widen(load<Element, kWidth<T>>(data + first_column<T>(), columns - first_column<T>()));
  });
}

template <class Body>
FSDP_DEVICE void for_each_matrix(int64_t matrices, Body body) {
  for (int64_t matrix = blockIdx.z; matrix < matrices; matrix += gridDim.z) body(matrix);
}

/// Calls `use(row, read(row, left))` for this thread's rows. `left` is for load(), and is 0 for a read to be ignored.
template <class T, class Read, class Use>
FSDP_DEVICE void for_each_row(int64_t rows, int64_t columns, Read read, Use use) {
  const int64_t step = int64_t{gridDim.y} * blockDim.y;
  for (int64_t first = blockIdx.y * blockDim.y + threadIdx.y; first < rows; first += kRowsInFlight * step) {
    const auto batch = generate<kRowsInFlight>([&](int i) {
      const int64_t row = first + i * step;
      return row < rows ? read(row, columns - first_column<T>()) : read(first, 0);
    });
    unroll<kRowsInFlight>([&](int i) {
      if (first + i * step < rows) use(first + i * step, batch[i]);
    });
  }
}

/// What a backward kernel reads of a row.
template <class T>
struct BackwardPacks {
  static FSDP_DEVICE BackwardPacks read(const call::In& dy, const call::In& x, int64_t at, int64_t left) {
    return {load(as<T>(dy) + at, left), load(as<T>(x) + at, left)};
  }

  Pack<T> dy, x;
};

/// Merges the parts that a block's threads hold of the same columns, by `part.merge(other)`. Returns whether this
/// thread's is now the whole. The whole block must call it. It may at once call it again, as other barriers then come
/// between the reading of a slot and its next writing.
template <class Part>
FSDP_DEVICE bool merge_down_block(Part& part) {
  __shared__ std::array<Part, kThreads> parts;
  for (unsigned half = blockDim.y / 2; half > 0; half /= 2) {
    if (threadIdx.y >= half && threadIdx.y < 2 * half) parts[threadIdx.y * blockDim.x + threadIdx.x] = part;
    __syncthreads();
    if (threadIdx.y < half) part.merge(parts[(threadIdx.y + half) * blockDim.x + threadIdx.x]);
  }
  return threadIdx.y == 0;
}

template <int kCount>
struct alignas(kAccessBytes) PartialSums {
  FSDP_DEVICE void merge(const PartialSums& other) {
    unroll<kCount>([&](int i) { sums[i] += other.sums[i]; });
  }

  Floats<kCount> sums;
};

/// Adds the block's sums and stores them. The whole block must call it.
template <class T>
FSDP_DEVICE void store_column_sums(const call::Out& target, int64_t columns, const Floats<kWidth<T>>& sums,
                                   int64_t matrix = 0, int64_t matrices = 1) {
  PartialSums<kWidth<T>> part{sums};
  if (!merge_down_block(part)) return;
  const int64_t row = blockIdx.y * matrices + matrix;
  store(target, row * columns + first_column<T>(), columns - first_column<T>(), part.sums);
}

/// Returns the sums down this thread's rows of a matrix.
template <class T>
FSDP_DEVICE Floats<kWidth<T>> sum_own_rows(const T* x, int64_t rows, int64_t columns) {
  Floats<kWidth<T>> sums{};
  for_each_row<T>(
      rows, columns, [&](int64_t row, int64_t left) { return load(x + row * columns + first_column<T>(), left); },
      [&](int64_t, const Pack<T>& values) { unroll<kWidth<T>>([&](int i) { sums[i] += values[i]; }); });
  return sums;
}

}  // namespace fsdp::kernels::cuda
