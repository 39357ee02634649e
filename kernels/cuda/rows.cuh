// Kernels in which a team of threads shares each row of a matrix: a warp for a short row, a block for a long one.
#pragma once

#include <algorithm>

#include "kernels/cuda/pack.cuh"

namespace fsdp::kernels::cuda {

/// The team is the block's x dimension. Only teams of one warp share a block, and they meet no barrier, so a team
/// whose row is past the end may return at once.
template <class Kernel, class... Arguments>
void launch_rows(Kernel kernel, int64_t rows, int64_t columns, DType dtype, cudaStream_t stream,
                 const Arguments&... arguments) {
  const int64_t warps = team_warps(columns, dtype);
  const dim3 block(static_cast<unsigned>(warps * kLanes), warps == 1 ? kWarps : 1);
  launch(kernel, static_cast<unsigned>(ceil_div(rows, block.y)), block, stream, arguments...);
}

FSDP_DEVICE int64_t team_row() { return int64_t{blockIdx.x} * blockDim.y + threadIdx.y; }

struct Sum {
  template <class T>
  FSDP_DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  FSDP_DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
};

/// Combines the values of a warp. Every lane gets the same bits.
template <class T, class Combine>
FSDP_DEVICE T warp_reduce(T value, Combine combine) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(~0U, value, distance));
  }
  return value;
}

/// A whole warp multiplies two arrays and sums the products. Every lane gets the same bits.
template <class T>
FSDP_DEVICE float warp_dot_product(const T* a, const T* b, int64_t count) {
  float sum = 0;
#pragma unroll 2
  for (int64_t at = threadIdx.x % kLanes * kWidth<T>; at < count; at += kLanes * kWidth<T>) {
    const Pack<T> x = load(a + at, count - at), y = load(b + at, count - at);
    unroll<kWidth<T>>([&](int i) { sum = fmaf(x[i], y[i], sum); });
  }
  return warp_reduce(sum, Sum());
}

/// Combines the values of a team. Every thread gets the same bits.
template <class Combine>
FSDP_DEVICE float team_reduce(float value, Combine combine) {
  __shared__ Floats<kWarps> of_warp;
  value = warp_reduce(value, combine);
  if (blockDim.x == kLanes) return value;
  if (threadIdx.x % kLanes == 0) of_warp[threadIdx.x / kLanes] = value;
  __syncthreads();
  value = of_warp[0];
  for (unsigned warp = 1; warp < blockDim.x / kLanes; ++warp) value = combine(value, of_warp[warp]);
  __syncthreads();  // The next reduction writes the same array.
  return value;
}

/// A thread's packs of a row. The first kHeld are read once, together; a longer row's others, at every pass.
template <class T, int kHeld = kHeldPacks>
struct RowShare {
  FSDP_DEVICE RowShare(const T* start, int64_t length, float pad = 0) : row(start), columns(length), padding(pad) {
    held = generate<kHeld>([&](int slot) { return read(column_of(slot)); });
  }

  static FSDP_DEVICE int64_t column_of(int64_t slot) { return (slot * blockDim.x + threadIdx.x) * kWidth<T>; }
  FSDP_DEVICE Pack<T> read(int64_t column) const { return load(row + column, columns - column, padding); }

  const T* row;
  int64_t columns;
  float padding;
  std::array<Pack<T>, kHeld> held;
};

/// Calls `body(column, pack...)` for each of this thread's packs that starts before `end`.
template <class Body, class T, int kHeld, class... Others>
FSDP_DEVICE void for_each_pack(int64_t end, Body body, const RowShare<T, kHeld>& share, const Others&... others) {
  unroll<kHeld>([&](int slot) {
    if (share.column_of(slot) < end) body(share.column_of(slot), share.held[slot], others.held[slot]...);
  });
#pragma unroll 1
  for (int64_t column = share.column_of(kHeld); column < end; column += blockDim.x * kWidth<T>) {
    body(column, share.read(column), others.read(column)...);
  }
}

}  // namespace fsdp::kernels::cuda
