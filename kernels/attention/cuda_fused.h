// The CUDA back end's use of cuDNN for attention. CMake chooses the file that implements it.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <compare>
#include <cstdint>
#include <memory>
#include <string>

#include "fsdp/core/dtype.h"
#include "kernels/attention/workspace.h"

namespace fsdp::kernels::cuda {

/// Attention without dropout, in bf16 or fp16, on the current GPU.
class FusedAttention {
 public:
  enum class Pass : uint8_t { kForward, kBackward, kDeterministicBackward };

  /// The tensors. Forward reads the first three and writes the next two; backward writes the last three.
  enum Slot : uint8_t { kQ, kK, kV, kY, kLogSumExp, kDy, kDq, kDk, kDv, kSlots };
  /// Each aligned to 16 bytes.
  using Addresses = std::array<void*, kSlots>;

  /// How many of each sample's queries and keys are real. Both are null unless the problem masks its padding.
  struct Lengths {
    int32_t* queries = nullptr;
    int32_t* keys = nullptr;
    /// For a ragged problem: the element at which each sample starts in a tensor, and then that at which the last ends.
    /// Problem::offset_kind says which tensors share an array.
    std::array<int64_t*, kOffsetKinds> offsets{};
  };

  struct Problem {
    auto operator<=>(const Problem&) const = default;  // NOLINT(modernize-use-nullptr): a false alarm.

    static bool is_shared(Slot slot) { return slot == kK || slot == kV || slot == kDk || slot == kDv; }
    static int offset_kind(Slot slot) {
      if (slot == kQ || slot == kDq) return 0;
      return is_shared(slot) ? 1 : slot == kLogSumExp ? 3 : 2;
    }
    /// The query heads that share one of this tensor's heads.
    int64_t sharers(Slot slot) const { return is_shared(slot) ? group_size : 1; }
    bool writes(Slot slot) const { return pass == Pass::kForward ? slot >= kY : slot >= kDq; }
    DType dtype_of(Slot slot) const { return slot == kLogSumExp ? DType::kFloat32 : dtype; }
    int64_t length(Slot slot) const { return is_shared(slot) ? keys : queries; }
    /// [B, H, T, D].
    std::array<int64_t, 4> extents(Slot slot) const {
      return {batch, heads / sharers(slot), length(slot), slot == kLogSumExp ? 1 : head_size};
    }
    /// In elements.
    std::array<int64_t, 4> strides(Slot slot) const {
      if (slot == kLogSumExp && ragged) return {heads * queries, 1, heads, 1};
      if (slot == kLogSumExp) return {heads * queries, queries, 1, 1};
      const bool alone = !packed || slot == kY || slot == kDy;
      const int64_t token = (alone ? all_heads / sharers(slot) : all_heads + 2 * all_heads / group_size) * head_size;
      return {length(slot) * token, head_size, token, 1};
    }

    Pass pass;
    DType dtype;
    int64_t batch, heads, queries, keys, head_size;
    int64_t group_size;  // The query heads that share a key and a value.
    int64_t all_heads;   // In the tensors. With a batch of one, `heads` may be fewer, in whole groups.
    bool packed;         // Whether q, k and v lie side by side in one tensor, as their gradients then do.
    float scale;
    bool causal;         // There are then as many queries as keys.
    int64_t window;      // With `causal`, a query sees this many keys, its own included. 0 stands for all.
    bool masks_padding;  // Whether Lengths hide the last keys.
    /// Whether the samples lie end to end, as Lengths say. `batch`, `queries` and `keys` are then only upper bounds.
    bool ragged = false;
    int64_t most_tokens = 0;  // In all the samples of a ragged backward pass. This bounds cuDNN's workspace.
  };

  struct Prepared {
    int64_t workspace_bytes = 0;
    std::string refusal;  // Why the problem cannot be run. It is empty if it can.
  };

  virtual ~FusedAttention() = default;

  /// Deterministic backward may keep every score's gradient in its workspace, so it is given no more scores than this.
  virtual int64_t max_deterministic_scores() const = 0;
  /// The first problem of each kind is slow to prepare, since cuDNN compiles kernels for it.
  virtual const Prepared& prepare(const Problem& problem) = 0;
  virtual void run(const Problem& prepared, const Addresses& tensors, Lengths lengths, void* workspace,
                   cudaStream_t stream) = 0;
};

/// Null in a build without cuDNN.
std::unique_ptr<FusedAttention> make_fused_attention();

}  // namespace fsdp::kernels::cuda
