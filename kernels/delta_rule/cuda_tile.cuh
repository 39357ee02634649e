// Square matrices of fp32 that the threads of a block hold together, in registers.
//
// Only a product passes through shared memory, of which it takes 9 KiB, so registers alone limit how many blocks are
// resident. A thread holds four columns of two rows, and so does 32 multiplications for each 6 reads of shared memory.
// The whole block must call the functions that combine the elements of several threads.
#pragma once

#include "kernels/cuda/pack.cuh"
#include "kernels/delta_rule/calls.h"

namespace fsdp::kernels::cuda::delta {

inline constexpr int kSide = call::kDeltaChunk;
inline constexpr int kOwnRows = 2;
inline constexpr int kThreadsAcross = kSide / kFloatWidth;
inline constexpr int kTileThreads = kThreadsAcross * kSide / kOwnRows;

#define FSDP_TILE_KERNEL __global__ __launch_bounds__(kTileThreads, 2) void

// Lanes that are 1 apart share their columns, and lanes that are 2 apart their rows. Shared memory serves such pairs of
// wide reads as one.

FSDP_DEVICE int own_row(int r) {
  const int thread = static_cast<int>(threadIdx.x);
  return thread / (2 * kThreadsAcross) * 2 + thread % 2 + r * (kSide / kOwnRows);
}
FSDP_DEVICE int own_column() { return static_cast<int>(threadIdx.x) / 2 % kThreadsAcross * kFloatWidth; }

struct Tile {
  std::array<Floats<kFloatWidth>, kOwnRows> own;
};

/// Returns the tile whose elements are `value(row, column, element...)`, with the elements of `tiles` at that place.
template <class Value, class... Tiles>
FSDP_DEVICE Tile tabulate(Value value, const Tiles&... tiles) {
  Tile y;
#pragma unroll
  for (int r = 0; r < kOwnRows; ++r) {
#pragma unroll
    for (int i = 0; i < kFloatWidth; ++i) y.own[r][i] = value(own_row(r), own_column() + i, tiles.own[r][i]...);
  }
  return y;
}

FSDP_DEVICE Tile operator+(const Tile& a, const Tile& b) {
  return tabulate([](int, int, float x, float y) { return x + y; }, a, b);
}
FSDP_DEVICE Tile operator-(const Tile& a, const Tile& b) {
  return tabulate([](int, int, float x, float y) { return x - y; }, a, b);
}
FSDP_DEVICE Tile operator*(const Tile& a, const Tile& b) {
  return tabulate([](int, int, float x, float y) { return x * y; }, a, b);
}
FSDP_DEVICE Tile filled(float value) {
  return tabulate([&](int, int) { return value; });
}

/// Keeps the elements whose column is at most their row plus `diagonal`.
FSDP_DEVICE Tile lower(const Tile& x, int diagonal) {
  return tabulate([&](int row, int column, float value) { return column <= row + diagonal ? value : 0; }, x);
}

/// Marks a factor of a product.
struct Transposed {
  const Tile& tile;
};

/// A tile in shared memory. One more pack in each row puts a column's elements in different banks.
struct alignas(kAccessBytes) StagedTile {
  FSDP_DEVICE void put(const Tile& x) {
    unroll<kOwnRows>([&](int r) { pack_at(own_row(r), own_column()) = Pack<float>::round(x.own[r]); });
  }
  FSDP_DEVICE void put(const Transposed& x) {
    const int column = own_column();
    unroll<kOwnRows>([&](int r) {
      const int row = own_row(r);
      unroll<kFloatWidth>(
          [&](int i) { pack_at(column + i, row).words[row % kFloatWidth] = __float_as_uint(x.tile.own[r][i]); });
    });
  }
  FSDP_DEVICE Pack<float>& pack_at(int row, int column) { return packs[row][column / kFloatWidth]; }

  std::array<std::array<Pack<float>, kThreadsAcross + 1>, kSide> packs;
};

FSDP_DEVICE std::array<StagedTile, 2>& staged_factors() {
  __shared__ std::array<StagedTile, 2> factors;
  return factors;
}

/// Returns a * b + sum.
template <class Left, class Right>
FSDP_DEVICE Tile multiply(const Left& a, const Right& b, Tile sum = {}) {
  StagedTile &left = staged_factors()[0], &right = staged_factors()[1];
  __syncthreads();  // The last product has been read.
  left.put(a);
  right.put(b);
  __syncthreads();
#pragma unroll 2
  for (int inner = 0; inner < kSide; inner += kFloatWidth) {
    const auto rows = generate<kOwnRows>([&](int r) { return left.pack_at(own_row(r), inner); });
    unroll<kFloatWidth>([&](int step) {
      const Pack<float> columns = right.pack_at(inner + step, own_column());
      unroll<kOwnRows>([&](int r) {
        unroll<kFloatWidth>([&](int i) { sum.own[r][i] = fmaf(rows[r][step], columns[i], sum.own[r][i]); });
      });
    });
  }
  return sum;
}

/// Where a tile lies in memory. Its elements beyond `rows` and `columns` load as zero, and are not stored.
struct Region {
  int64_t offset, stride;
  int rows, columns;
};

FSDP_DEVICE Tile load_tile(const call::In& x, const Region& region) {
  return with_type(x, [&](const auto* data) {
    return tabulate([&](int row, int column) {
      const bool inside = row < region.rows && column < region.columns;
      return inside ? static_cast<float>(data[region.offset + row * region.stride + column]) : 0;
    });
  });
}

FSDP_DEVICE void store_tile(const call::Out& y, const Region& region, const Tile& x) {
  with_type(y, [&]<class T>(T* data) {
    unroll<kOwnRows>([&](int r) {
      T* first = data + region.offset + own_row(r) * region.stride + own_column();
      unroll<kFloatWidth>([&](int i) {
        if (own_row(r) < region.rows && own_column() + i < region.columns) first[i] = static_cast<T>(x.own[r][i]);
      });
    });
  });
}

// These move the first rows of a contiguous, aligned tile, a pack at a time.

FSDP_DEVICE Tile load_rows(const float* first, int rows) {
  return {generate<kOwnRows>([&](int r) {
    const float* at = first + own_row(r) * kSide + own_column();
    return own_row(r) < rows ? widen(*reinterpret_cast<const Pack<float>*>(at)) : Floats<kFloatWidth>{};
  })};
}

FSDP_DEVICE void store_rows(float* first, int rows, const Tile& x) {
  unroll<kOwnRows>([&](int r) {
    if (own_row(r) < rows) Pack<float>::round(x.own[r]).write(first + own_row(r) * kSide + own_column());
  });
}

/// Returns a tile that has one number for each row in all its columns.
FSDP_DEVICE Tile load_column(const float* first, int stride, int rows) {
  return tabulate([&](int row, int) { return row < rows ? first[row * stride] : 0; });
}

/// Stores the first column.
FSDP_DEVICE void store_column(float* first, int stride, int rows, const Tile& x) {
  unroll<kOwnRows>([&](int r) {
    if (own_column() == 0 && own_row(r) < rows) first[own_row(r) * stride] = x.own[r][0];
  });
}

}  // namespace fsdp::kernels::cuda::delta
