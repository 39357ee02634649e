// The parts of a block's matmul: panels of the operands in shared memory, and each warp's sums in registers.
#pragma once

#include <cuda_pipeline_primitives.h>
#include <mma.h>

#include "kernels/cuda/pack.cuh"

namespace fsdp::kernels::cuda::grouped {

/// A block computes a square of c with this side, and each of its warps a rectangle of that.
inline constexpr int kSide = 128;
inline constexpr int kWarpRows = 64;
inline constexpr int kWarpColumns = 32;
static_assert(kSide * kSide == kWarps * kWarpRows * kWarpColumns);

/// A panel has this many terms of each sum. They take 64 bytes in any type.
template <class T>
inline constexpr int kDepth = 4 * kWidth<T>;

/// Each row in shared memory is padded by a pack, so that a column's packs lie in different banks.
inline constexpr int kPanelBytes = kSide * (kDepth<float> + kFloatWidth) * sizeof(float);
inline constexpr int kSumsStride = kSide + kFloatWidth;

/// kDepth terms for each of kSide lines, which are rows of a or columns of b. It is laid out as the operand is, so a
/// copy never transposes: with `kTermsAdjoin`, a line's terms are neighbours.
template <class T, bool kTermsAdjoin>
struct Panel {
  static constexpr bool kAdjoining = kTermsAdjoin;
  static constexpr int kRows = kTermsAdjoin ? kSide : kDepth<T>;
  static constexpr int kColumns = kTermsAdjoin ? kDepth<T> : kSide;
  static constexpr int kStride = kColumns + kWidth<T>;
  static_assert(sizeof(T) * kRows * kStride <= kPanelBytes);

  FSDP_DEVICE const T* at(int line, int term) const {
    return data + (kTermsAdjoin ? line * kStride + term : term * kStride + line);
  }

  /// The block starts to copy a panel from `corner` of an operand, which has so many `lines` and `terms` from there on.
  /// Whatever lies outside those becomes zero. Only whole, aligned packs can arrive in the background.
  FSDP_DEVICE void fetch(const T* corner, int stride, int lines, int terms) const {
    constexpr unsigned kPacksAcross = kColumns / kWidth<T>;
    constexpr int kRowsAtOnce = kThreads / kPacksAcross;
    const auto row = static_cast<int>(threadIdx.x / kPacksAcross);
    const auto column = static_cast<int>(threadIdx.x % kPacksAcross * kWidth<T>);
    const T* from = corner + (int64_t{row} * stride + column);
    unroll<kRows / kRowsAtOnce>([&](int i) {
      const bool inside = row + i * kRowsAtOnce < (kTermsAdjoin ? lines : terms);
      fetch_pack(data + (row + i * kRowsAtOnce) * kStride + column, from + int64_t{i} * kRowsAtOnce * stride,
                 inside ? (kTermsAdjoin ? terms : lines) - column : 0);
    });
  }

  static FSDP_DEVICE void fetch_pack(T* to, const T* from, int left) {
    if (Pack<T>::fits(from, left)) return __pipeline_memcpy_async(to, from, kAccessBytes);
    *reinterpret_cast<Pack<T>*>(to) = {};
#pragma unroll 1
    for (int i = 0; i < left && i < kWidth<T>; ++i) to[i] = from[i];
  }

  /// Returns how far apart an operand's panels start.
  static FSDP_DEVICE int64_t step(int stride) { return int64_t{kDepth<T>} * (kTermsAdjoin ? 1 : stride); }

  T* data;
};

/// A warp's sums, by plain multiply-adds in fp32. A lane has every eighth row and every fourth column.
template <class T>
class LaneSums {
 public:
  /// Adds the products of the panels' lines from `row` and from `column` on.
  template <class A, class B>
  FSDP_DEVICE void add(const A& a, const B& b, int row, int column) {
#pragma unroll 2
    for (int term = 0; term < kDepth<T>; ++term) {
      const auto as = generate<kEach>([&](int i) { return static_cast<float>(*a.at(row + own_row(i), term)); });
      const auto bs = generate<kEach>([&](int j) { return static_cast<float>(*b.at(column + own_column(j), term)); });
      unroll<kEach * kEach>([&](int i) { sums_[i] = fmaf(as[i / kEach], bs[i % kEach], sums_[i]); });
    }
  }

  /// The rows of `to` lie kSumsStride apart.
  FSDP_DEVICE void store(float* to) const {
    unroll<kEach * kEach>([&](int i) { to[own_row(i / kEach) * kSumsStride + own_column(i % kEach)] = sums_[i]; });
  }

 private:
  static constexpr int kEach = 8;
  static constexpr int kAcross = kWarpColumns / kEach;
  static FSDP_DEVICE int lane() { return static_cast<int>(threadIdx.x) % kLanes; }
  static FSDP_DEVICE int own_row(int i) { return i * (kWarpRows / kEach) + lane() / kAcross; }
  static FSDP_DEVICE int own_column(int j) { return j * kAcross + lane() % kAcross; }

  Floats<kEach * kEach> sums_{};
};

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800

/// Tensor cores take bf16 only from Ampere on.
template <class T>
using WarpSums = LaneSums<T>;

#else

namespace wmma = nvcuda::wmma;

inline constexpr int kEdge = 16;  // A fragment is a square with this side.

template <class Use, class T, class Layout = void>
using Fragment = wmma::fragment<Use, kEdge, kEdge, kEdge, T, Layout>;

template <class Use, class T, class Layout>
FSDP_DEVICE void load_shared(Fragment<Use, T, Layout>& to, const T* from, unsigned stride) {
  wmma::load_matrix_sync(to, from, stride);
}

#ifdef __CUDA_ARCH__
// For bf16, nvcc does not notice that a matrix is in shared memory, and reads it by words instead of with ldmatrix.
// These overloads are the same instruction with the memory named.
#define FSDP_LOAD_SHARED_BF16(operand, layout)                                                                    \
  FSDP_DEVICE void load_shared(Fragment<wmma::matrix_##operand, __nv_bfloat16, wmma::layout##_major>& to,         \
                               const __nv_bfloat16* from, unsigned stride) {                                      \
    auto* words = reinterpret_cast<uint32_t*>(&to);                                                               \
    asm volatile("wmma.load." #operand ".sync.aligned." #layout ".m16n16k16.shared.bf16 {%0,%1,%2,%3}, [%4], %5;" \
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])                                 \
                 : "r"(static_cast<uint32_t>(__cvta_generic_to_shared(from))), "r"(stride)                        \
                 : "memory");                                                                                     \
  }
FSDP_LOAD_SHARED_BF16(a, row)
FSDP_LOAD_SHARED_BF16(a, col)
FSDP_LOAD_SHARED_BF16(b, row)
FSDP_LOAD_SHARED_BF16(b, col)
#undef FSDP_LOAD_SHARED_BF16
#endif

/// The same sums for a half type, on tensor cores.
template <class T>
class TensorCoreSums {
 public:
  FSDP_DEVICE TensorCoreSums() {
    unroll<kDown * kAcross>([&](int i) { wmma::fill_fragment(sums_[i], 0.0F); });
  }

  template <class A, class B>
  FSDP_DEVICE void add(const A& a, const B& b, int row, int column) {
    using LayoutOfA = std::conditional_t<A::kAdjoining, wmma::row_major, wmma::col_major>;
    using LayoutOfB = std::conditional_t<B::kAdjoining, wmma::col_major, wmma::row_major>;
#pragma unroll 1  // The fragments of two steps would not fit the registers.
    for (int term = 0; term < kDepth<T>; term += kEdge) {
      std::array<Fragment<wmma::matrix_b, T, LayoutOfB>, kAcross> bs;
      unroll<kAcross>([&](int j) { load_shared(bs[j], b.at(column + j * kEdge, term), B::kStride); });
      unroll<kDown>([&](int i) {
        Fragment<wmma::matrix_a, T, LayoutOfA> part;
        load_shared(part, a.at(row + i * kEdge, term), A::kStride);
        unroll<kAcross>([&](int j) { wmma::mma_sync(sums_[i * kAcross + j], part, bs[j], sums_[i * kAcross + j]); });
      });
    }
  }

  FSDP_DEVICE void store(float* to) const {
    unroll<kDown * kAcross>([&](int i) {
      float* corner = to + i / kAcross * kEdge * kSumsStride + i % kAcross * kEdge;
      wmma::store_matrix_sync(corner, sums_[i], kSumsStride, wmma::mem_row_major);
    });
  }

 private:
  static constexpr int kDown = kWarpRows / kEdge;
  static constexpr int kAcross = kWarpColumns / kEdge;

  std::array<Fragment<wmma::accumulator, float>, kDown * kAcross> sums_;
};

/// Tensor cores would round fp32 to TF32.
template <class T>
using WarpSums = std::conditional_t<std::is_same_v<T, float>, LaneSums<T>, TensorCoreSums<T> >;

#endif

}  // namespace fsdp::kernels::cuda::grouped
