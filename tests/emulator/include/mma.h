// Stands in for CUDA's header of this name, which is empty for a host compiler: a warp's matmuls on tensor cores.
//
// The manual leaves open which lane holds which element of a fragment, so here lane 0 holds them all. The other lanes
// only show that they make the same call.
#pragma once

#include <array>
#include <cstdint>
#include <type_traits>

#include "tests/emulator/emulator.h"
#include "tests/emulator/kernel.h"

// NOLINTBEGIN(readability-identifier-naming): NVIDIA's names.
namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
struct col_major;
enum layout_t { mem_row_major, mem_col_major };

inline constexpr int kEdge = 16;

template <class Use, int kM, int kN, int kK, class T, class Layout = void>
struct fragment {
  static_assert(kM == kEdge && kN == kEdge && kK == kEdge, "only the square shape is emulated");
  std::array<float, kEdge * kEdge> by_rows;
};

template <class Use, class T, class Layout = void>
using Square = fragment<Use, kEdge, kEdge, kEdge, T, Layout>;

/// Waits for the whole warp, checks the manual's rules for a matrix in memory, and returns whether this is lane 0.
template <class T>
bool meet_at(const T* matrix, unsigned stride) {
  using namespace fsdp::emulator;
  const auto address = reinterpret_cast<uintptr_t>(matrix);
  expect(shuffle(~0U, address, 0) == address, "the lanes of a warp name different matrices for one fragment");
  expect(address % 32 == 0 && stride * sizeof(T) % 16 == 0,
         "a fragment's matrix must be aligned to 32 bytes, and its rows must lie a multiple of 16 apart");
  return this_lane() == 0;
}

inline void fill_fragment(Square<accumulator, float>& sums, float value) {
  if (fsdp::emulator::this_lane() == 0) sums.by_rows.fill(value);
}

template <class Use, class T, class Layout>
void load_matrix_sync(Square<Use, T, Layout>& to, const T* from, unsigned stride) {
  if (!meet_at(from, stride)) return;
  for (int i = 0; i < kEdge * kEdge; ++i) {
    const int at = std::is_same_v<Layout, row_major> ? i : i % kEdge * kEdge + i / kEdge;
    to.by_rows[at] = static_cast<float>(from[i / kEdge * stride + i % kEdge]);
  }
}

inline void store_matrix_sync(float* to, const Square<accumulator, float>& from, unsigned stride, layout_t layout) {
  if (!meet_at(to, stride)) return;
  for (int i = 0; i < kEdge * kEdge; ++i) {
    to[i / kEdge * stride + i % kEdge] = from.by_rows[layout == mem_row_major ? i : i % kEdge * kEdge + i / kEdge];
  }
}

template <class T, class LayoutOfA, class LayoutOfB>
void mma_sync(Square<accumulator, float>& d, const Square<matrix_a, T, LayoutOfA>& a,
              const Square<matrix_b, T, LayoutOfB>& b, const Square<accumulator, float>& c) {
  if (fsdp::emulator::this_lane() != 0) return;
  std::array sums = c.by_rows;
  for (int row = 0; row < kEdge; ++row) {
    for (int term = 0; term < kEdge; ++term) {
      for (int column = 0; column < kEdge; ++column) {
        sums[row * kEdge + column] += a.by_rows[row * kEdge + term] * b.by_rows[term * kEdge + column];
      }
    }
  }
  d.by_rows = sums;
}

}  // namespace nvcuda::wmma
// NOLINTEND(readability-identifier-naming)
