// Fused and tiled attention keep the same log_sum_exp, so each pass chooses between them for itself.
#include "kernels/attention/cuda_router.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "kernels/attention/cuda_tiled.h"
#include "kernels/attention/workspace.h"
#include "kernels/cuda/workspace.h"
#include "kernels/elementwise/cuda_resize.h"

namespace fsdp::kernels::cuda {
namespace {

using Addresses = FusedAttention::Addresses;
using Pass = FusedAttention::Pass;
using Problem = FusedAttention::Problem;
using Slot = FusedAttention::Slot;
using enum FusedAttention::Slot;

/// The largest divisor of `count` that is at most `limit`, or 0.
int64_t largest_divisor(int64_t count, int64_t limit) {
  int64_t divisor = std::min(count, limit);
  while (divisor > 0 && count % divisor != 0) --divisor;
  return divisor;
}

/// Equal pieces with at most `max_scores` each: whole samples if one fits, or else some groups of one. May be empty.
Problem piece_of(Problem whole, int64_t max_scores) {
  const int64_t max_heads = max_scores / (whole.length * whole.length);
  whole.batch = std::max<int64_t>(largest_divisor(whole.batch, max_heads / whole.heads), 1);
  whole.heads = largest_divisor(whole.heads / whole.group_size, max_heads / whole.group_size) * whole.group_size;
  return whole;
}

/// The addresses of the piece that starts at this sample and query head.
Addresses addresses_from(Addresses tensors, const Problem& whole, int64_t sample, int64_t head) {
  for (int slot = 0; slot < FusedAttention::kSlots; ++slot) {
    if (tensors[slot] == nullptr) continue;
    const auto strides = whole.strides(static_cast<Slot>(slot));
    const int64_t offset = sample * strides[0] + head / whole.sharers(static_cast<Slot>(slot)) * strides[1];
    tensors[slot] = static_cast<std::byte*>(tensors[slot]) + offset * size_of(whole.dtype_of(static_cast<Slot>(slot)));
  }
  return tensors;
}

/// A call's tensors as the fused kernels take them, which is at the problem's length and aligned. Tensors that are
/// not so already are copied to workspace, with zeros after the end of each sequence. No real token sees those, since
/// attention is causal, and they add nothing to any gradient, since their dy is zero.
class PaddedTensors {
 public:
  /// `given` has the packed qkv as kQ, and its gradient as kDq.
  PaddedTensors(const Queue& queue, const Problem& problem, int64_t length, const Addresses& given)
      : queue_(queue), problem_(problem), length_(length), given_(given) {
    for (const Slot slot : kWhole) {
      if (given[slot] == nullptr || (length == problem.length && aligned(given[slot]))) continue;
      const Resize copy = resizing(slot, problem.length, length);
      copies_[slot] = queue.scratch(copy.rows * copy.to_columns * size_of(copy.dtype));
      if (!problem.writes(slot)) run(queue, copy, copies_[slot].data(), given[slot]);
    }
  }

  Addresses addresses() const {
    Addresses tensors{};
    for (const Slot slot : kWhole)
      tensors[slot] = copies_[slot].data() != nullptr ? copies_[slot].data() : given_[slot];
    for (const Slot slot : {kK, kV, kDk, kDv}) {
      if (tensors[slot - 1] == nullptr) continue;
      const int64_t width = problem_.extents(static_cast<Slot>(slot - 1))[1] * problem_.head_size;
      tensors[slot] = static_cast<std::byte*>(tensors[slot - 1]) + width * size_of(problem_.dtype);
    }
    return tensors;
  }

  void copy_results_back() const {
    for (const Slot slot : kWhole) {
      if (copies_[slot].data() == nullptr || !problem_.writes(slot)) continue;
      run(queue_, resizing(slot, length_, problem_.length), given_[slot], copies_[slot].data());
    }
  }

 private:
  static constexpr std::array kWhole{kQ, kY, kLogSumExp, kDy, kDq};

  /// A row is one sample, or in log_sum_exp one head of it.
  Resize resizing(Slot slot, int64_t to_length, int64_t from_length) const {
    const int64_t per_token = problem_.strides(slot)[2];
    return {.dtype = problem_.dtype_of(slot),
            .rows = problem_.batch * (slot == kLogSumExp ? problem_.heads : 1),
            .to_columns = to_length * per_token,
            .from_columns = from_length * per_token};
  }

  const Queue& queue_;
  Problem problem_;
  int64_t length_;
  Addresses given_;
  std::array<Block, FusedAttention::kSlots> copies_;
};

}  // namespace

bool AttentionRouter::try_fused(const Queue& queue, const call::Attention& c) {
  Addresses tensors{};
  tensors[kQ] = const_cast<void*>(c.qkv.data);
  tensors[kY] = c.y.data;
  tensors[kLogSumExp] = c.log_sum_exp;
  return accepts(c.qkv.dtype, c.shape, c.mask) && try_fused(queue, Pass::kForward, c.qkv.dtype, c.shape, tensors);
}

bool AttentionRouter::try_fused(const Queue& queue, const call::AttentionBackward& c) {
  Addresses tensors{};
  tensors[kQ] = const_cast<void*>(c.qkv.data);
  tensors[kY] = const_cast<void*>(c.y.data);
  tensors[kLogSumExp] = const_cast<float*>(c.log_sum_exp);
  tensors[kDy] = const_cast<void*>(c.dy.data);
  tensors[kDq] = c.dqkv.data;
  const Pass pass = deterministic_ ? Pass::kDeterministicBackward : Pass::kBackward;
  return accepts(c.qkv.dtype, c.shape, c.mask) && try_fused(queue, pass, c.qkv.dtype, c.shape, tensors);
}

/// These reasons are the same on every rank, so rank 0 alone gives them.
bool AttentionRouter::accepts(DType dtype, const call::AttentionShape& shape, const DropoutMask& mask) {
  const Logger log = log_.once();
  if (dtype == DType::kFloat32) return decline(log, "cuDNN does not fuse it in fp32. Compute in bf16 to avoid that");
  if (fused_ == nullptr)
    return decline(log, "this build has no cuDNN or no cudnn-frontend. docs/gpu.md says how to add them");
  // cuDNN would draw a mask of its own, which depends on how a batch is split.
  if (mask.probability > 0) return decline(log, "it has dropout. --dropout 0 avoids that");
  if (shape.head_size % width_of(dtype) != 0) {
    return decline(log, fmt::format("cuDNN needs a head size that is a multiple of 8, not {}", shape.head_size));
  }
  return true;
}

/// These reasons may depend on the length of one rank's batch, so each rank gives its own.
bool AttentionRouter::try_fused(const Queue& queue, Pass pass, DType dtype, const call::AttentionShape& shape,
                                const Addresses& tensors) {
  const int64_t length = round_up(shape.length, kFusedLengthUnit);
  const Problem whole{pass, dtype, shape.batch, shape.heads, length, shape.head_size, shape.group_size, shape.heads};
  const int64_t max_scores = std::min(deterministic_scores(shape), fused_->max_deterministic_scores());
  const Problem piece = pass == Pass::kDeterministicBackward ? piece_of(whole, max_scores) : whole;
  if (piece.heads == 0) {
    return decline(log_,
                   "cuDNN's deterministic backward pass needs too much memory for sequences this long. Shorter "
                   "ones, or leaving out --deterministic, avoid that");
  }
  const FusedAttention::Prepared prepared = fused_->prepare(piece);
  if (!prepared.refusal.empty()) return decline(log_, "cuDNN refused it: " + prepared.refusal);

  const PaddedTensors padded(queue, whole, shape.length, tensors);
  const Block workspace = queue.scratch(prepared.workspace_bytes);
  for (int64_t sample = 0; sample < whole.batch; sample += piece.batch) {
    for (int64_t head = 0; head < whole.heads; head += piece.heads) {
      fused_->run(piece, addresses_from(padded.addresses(), whole, sample, head), workspace.data(), queue);
    }
  }
  padded.copy_results_back();
  return true;
}

bool AttentionRouter::decline(const Logger& log, const std::string& reason) {
  if (reasons_.insert(reason).second)
    log.warn("attention runs tiled, which is several times slower, because " + reason);
  return false;
}

void run(const Queue& queue, const call::Attention& c) {
  if (!queue.attention.try_fused(queue, c)) run_tiled(queue, c);
}

void run(const Queue& queue, const call::AttentionBackward& c) {
  if (!queue.attention.try_fused(queue, c)) run_tiled(queue, c);
}

void load_attention(KernelTable& table) {
  add_kernels(table, call::AttentionCalls());
  preload_attention();
}

}  // namespace fsdp::kernels::cuda
