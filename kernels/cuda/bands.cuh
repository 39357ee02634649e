// Sums down the columns of a matrix, inside a kernel that works along its rows.
//
// Each team of rows.cuh takes a band: every row whose index equals the team's, modulo the number of bands. Its threads
// keep the sums of their own columns in registers, and sum_rows then adds the bands. The shape alone decides the order.
#pragma once

#include "kernels/cuda/rows.cuh"
#include "kernels/cuda/run.h"
#include "kernels/sum_rows/calls.h"

namespace fsdp::kernels::cuda {

// The sums and a row do not fit in the registers that FSDP_KERNEL allows.
#define FSDP_BAND_KERNEL __global__ __launch_bounds__(kThreads, 1) void

/// The workspace for the bands' sums, from before a kernel's launch until finish().
class BandSums {
 public:
  /// `y` may be null.
  BandSums(const Queue& queue, const call::Out& y, int64_t bands, int64_t columns)
      : queue_(queue),
        memory_(queue.scratch(bands * columns * kFloatBytes)),
        sum_{y, {memory_.data()}, bands, columns} {}

  /// Returns what the kernel gives to HeldSums::store.
  call::Out target() const { return {memory_.data()}; }
  void finish() const {
    if (sum_.y.data != nullptr) queue_.run(sum_);
  }

 private:
  const Queue& queue_;
  Block memory_;
  call::SumRows sum_;
};

/// Starts to bring a row that the team holds whole into the L2 cache.
template <class T>
FSDP_DEVICE void prefetch_row([[maybe_unused]] const T* row, [[maybe_unused]] int64_t columns) {
#ifdef __CUDA_ARCH__
  const int64_t column = threadIdx.x * kHeldPacks * kWidth<T>;
  if (column < columns) asm volatile("prefetch.global.L2 [%0];" ::"l"(row + column));
#endif
}

/// Calls `body(row, x, dy)` for each row in the team's band of a norm's backward pass. Too few warps fit beside each
/// other to hide the memory's latency, so each asks for its next row ahead.
template <class T, class Call, class Body>
FSDP_DEVICE void for_each_row_of_band(const Call& c, int64_t bands, Body body) {
  for (int64_t row = team_row(); row < c.rows; row += bands) {
    const RowShare<T> xs(as<T>(c.x) + row * c.columns, c.columns), dys(as<T>(c.dy) + row * c.columns, c.columns);
    if (row + bands < c.rows) {
      const int64_t next = (row + bands) * c.columns;
      prefetch_row(as<T>(c.x) + next, c.columns);
      prefetch_row(as<T>(c.dy) + next, c.columns);
      if (c.dx.add) prefetch_row(as<T>(c.dx) + next, c.columns);
    }
    body(row, xs, dys);
  }
}

/// A thread's sums, for rows that its team holds whole.
template <class T>
class HeldSums {
 public:
  /// `term(slot, i)` is for element i of RowShare::held[slot].
  template <class Term>
  FSDP_DEVICE void add(Term term) {
    unroll<kHeldPacks>([&](int slot) { unroll<kWidth<T>>([&](int i) { sums_[slot][i] += term(slot, i); }); });
  }

  FSDP_DEVICE void store(const call::Out& target, int64_t columns) const {
    unroll<kHeldPacks>([&](int slot) {
      const int64_t column = RowShare<T>::column_of(slot);
      cuda::store(as<float>(target) + team_row() * columns + column, columns - column, sums_[slot]);
    });
  }

 private:
  std::array<Floats<kWidth<T>>, kHeldPacks> sums_{};
};

}  // namespace fsdp::kernels::cuda
