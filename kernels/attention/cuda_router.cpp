// Fused and tiled attention keep the same log_sum_exp, so each pass chooses between them for itself.
#include "kernels/attention/cuda_router.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "kernels/attention/cuda_decode.h"
#include "kernels/attention/cuda_fused_inputs.h"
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
  const int64_t max_heads = max_scores / (whole.queries * whole.keys);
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

/// A call's tensors as the fused kernels take them, which is at the problem's lengths and aligned. Tensors that are
/// not so already are copied to workspace, with zeros after the end of each sequence. Causality or the padding mask
/// hides the added keys, and the added queries contribute nothing to any gradient, since their dy is zero.
class PaddedTensors {
 public:
  PaddedTensors(const Queue& queue, const Problem& problem, const call::AttentionShape& shape, const Addresses& given)
      : queue_(queue), problem_(problem), shape_(shape), given_(given) {
    for (const Slot slot : kAllSlots) {
      if (given[slot] == nullptr || follows_packed(slot)) continue;
      if (given_length(slot) == problem.length(slot) && aligned(given[slot])) continue;
      const Resize copy = resizing(slot, problem.length(slot), given_length(slot));
      copies_[slot] = queue.scratch(copy.rows * copy.to_columns * size_of(copy.dtype));
      if (!problem.writes(slot)) run(queue, copy, copies_[slot].data(), given[slot]);
    }
  }

  Addresses addresses() const {
    Addresses tensors = given_;
    for (const Slot slot : kAllSlots) {
      if (copies_[slot].data() != nullptr) tensors[slot] = copies_[slot].data();
      if (given_[slot] == nullptr || !follows_packed(slot)) continue;
      const int64_t width = problem_.extents(static_cast<Slot>(slot - 1))[1] * problem_.head_size;
      tensors[slot] = static_cast<std::byte*>(tensors[slot - 1]) + width * size_of(problem_.dtype);
    }
    return tensors;
  }

  void copy_results_back() const {
    for (const Slot slot : kAllSlots) {
      if (copies_[slot].data() == nullptr || !problem_.writes(slot)) continue;
      run(queue_, resizing(slot, given_length(slot), problem_.length(slot)), given_[slot], copies_[slot].data());
    }
  }

 private:
  static constexpr std::array kAllSlots{kQ, kK, kV, kY, kLogSumExp, kDy, kDq, kDk, kDv};

  /// Packed keys and values are copied with their queries.
  bool follows_packed(Slot slot) const { return problem_.packed && Problem::is_shared(slot); }
  int64_t given_length(Slot slot) const { return Problem::is_shared(slot) ? shape_.keys : shape_.queries; }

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
  call::AttentionShape shape_;
  Addresses given_;
  std::array<Block, FusedAttention::kSlots> copies_;
};

/// Workspace with the same length for each sample, if the problem masks its padding.
Block sample_lengths(const Queue& queue, const Problem& problem, int64_t length) {
  if (!problem.masks_padding) return {};
  Block lengths = queue.scratch(problem.batch * int64_t{sizeof(int32_t)});
  fill_lengths(queue, reinterpret_cast<int32_t*>(lengths.data()), problem.batch, static_cast<int32_t>(length));
  return lengths;
}

Problem dense_problem(Pass pass, const call::AttentionInputs& in, const call::AttentionShape& shape) {
  return {.pass = pass,
          .dtype = in.qkv.q.dtype,
          .batch = shape.batch,
          .heads = shape.heads,
          .queries = round_up(shape.queries, kFusedLengthUnit),
          .keys = round_up(shape.keys, kFusedLengthUnit),
          .head_size = shape.head_size,
          .group_size = shape.group_size,
          .all_heads = shape.heads,
          .packed = shape.packed,
          .scale = in.scale,
          .causal = shape.causal,
          .window = shape.window,
          .masks_padding = !shape.causal && shape.keys % kFusedLengthUnit != 0};
}

/// Each document is a sample.
Problem ragged_problem(Pass pass, const call::AttentionInputs& in) {
  Problem problem = dense_problem(pass, in, in.shape.of_document(in.longest_document()));
  problem.batch = ragged_bound(std::ssize(in.document_lengths), kLeastRaggedBatch);
  problem.queries = problem.keys = ragged_bound(problem.queries);
  problem.masks_padding = problem.ragged = true;
  problem.most_tokens = pass == Pass::kForward ? 0 : ragged_bound(in.shape.queries);
  return problem;
}

/// Runs `fused` with a copy of some tokens' log_sum_exp in the problem's layout. Forward writes it, and backward reads
/// it.
template <class Fused>
bool with_statistics_as(const Queue& queue, const Problem& problem, Statistics ours, int64_t tokens, Fused fused) {
  const Block memory = queue.scratch(problem.heads * tokens * kFloatBytes);
  auto* const data = reinterpret_cast<float*>(memory.data());
  const Statistics theirs = problem.ragged ? Statistics{data, 1, problem.heads} : Statistics{data, tokens, 1};
  if (!problem.writes(kLogSumExp)) copy_statistics(queue, theirs, ours, problem.heads, tokens);
  if (!fused(data)) return false;
  if (problem.writes(kLogSumExp)) copy_statistics(queue, ours, theirs, problem.heads, tokens);
  return true;
}

}  // namespace

bool AttentionRouter::try_fused(const Queue& queue, const call::Attention& c) {
  Addresses tensors{};
  tensors[kY] = c.y.data;
  tensors[kLogSumExp] = c.log_sum_exp;
  return accepts(c.in) && try_fused(queue, Pass::kForward, c.in, tensors);
}

bool AttentionRouter::try_fused(const Queue& queue, const call::AttentionBackward& c) {
  Addresses tensors{};
  tensors[kY] = const_cast<void*>(c.y.data);
  tensors[kLogSumExp] = const_cast<float*>(c.log_sum_exp);
  tensors[kDy] = const_cast<void*>(c.dy.data);
  tensors[kDq] = c.dqkv.q.data;
  tensors[kDk] = c.dqkv.k.data;
  tensors[kDv] = c.dqkv.v.data;
  const Pass pass = deterministic_ ? Pass::kDeterministicBackward : Pass::kBackward;
  return accepts(c.in) && try_fused(queue, pass, c.in, tensors);
}

/// These reasons follow from the model and its options, so rank 0 alone gives them.
bool AttentionRouter::accepts(const call::AttentionInputs& in) {
  const Logger& log = first_rank_log_;
  const call::AttentionShape& shape = in.shape;
  const DType dtype = in.qkv.q.dtype;
  if (dtype == DType::kFloat32) return decline(log, "cuDNN does not fuse it in fp32. Compute in bf16 to avoid that");
  if (fused_ == nullptr)
    return decline(log, "this build has no cuDNN or no cudnn-frontend. docs/gpu.md says how to add them");
  // cuDNN would draw a mask of its own, which depends on how a batch is split.
  if (in.dropout.probability > 0) return decline(log, "it has dropout. --dropout 0 avoids that");
  const bool knows_documents = !in.document_lengths.empty();
  if (in.documents != nullptr && !knows_documents) {
    return decline(log, "the lengths of its documents are not known. Make its Documents from those");
  }
  const int64_t window = knows_documents ? shape.of_document(in.longest_document()).window : shape.window;
  if (window > 0 && !shape.causal) return decline(log, "it has a window but is not causal");
  if (shape.key_rows != shape.keys || (shape.causal && shape.queries != shape.keys)) {
    return decline(log, "its queries continue earlier keys, as with a KV cache");
  }
  if (shape.head_size % width_of(dtype) != 0) {
    return decline(log, "cuDNN needs a head size that is a multiple of 8, not ", std::to_string(shape.head_size));
  }
  return true;
}

bool AttentionRouter::try_fused(const Queue& queue, Pass pass, const call::AttentionInputs& in, Addresses tensors) {
  tensors[kQ] = const_cast<void*>(in.qkv.q.data);
  tensors[kK] = const_cast<void*>(in.qkv.k.data);
  tensors[kV] = const_cast<void*>(in.qkv.v.data);
  if (in.document_lengths.size() <= 1) return try_dense(queue, dense_problem(pass, in, in.shape), in.shape, tensors);
  return try_ragged(queue, pass, in, tensors) || try_each_document(queue, pass, in, tensors);
}

/// cuDNN's ragged backward pass needs Hopper, and is deterministic only with a score for each pair of padded tokens.
bool AttentionRouter::try_ragged(const Queue& queue, Pass pass, const call::AttentionInputs& in, Addresses tensors) {
  if (pass == Pass::kDeterministicBackward || !std::ranges::all_of(tensors, aligned)) return false;
  const Problem problem = ragged_problem(pass, in);
  const FusedAttention::Prepared& prepared = fused_->prepare(problem);
  if (!prepared.refusal.empty() || prepared.workspace_bytes > ragged_allowance(in.shape, pass != Pass::kForward)) {
    return false;
  }

  const int64_t tokens = in.shape.queries;
  const Statistics ours{static_cast<float*>(tensors[kLogSumExp]), tokens, 1};
  return with_statistics_as(queue, problem, ours, tokens, [&](float* theirs) {
    const int64_t slots = problem.batch + 2;  // An even number keeps each array aligned.
    const Block lengths = queue.scratch(problem.batch * int64_t{sizeof(int32_t)});
    const Block offsets = queue.scratch(kOffsetKinds * slots * int64_t{sizeof(int64_t)});
    LocateDocuments located{.lengths = reinterpret_cast<int32_t*>(lengths.data()),
                            .documents = in.documents,
                            .tokens = tokens,
                            .batch = problem.batch};
    for (const Slot slot : {kQ, kK, kY, kLogSumExp}) {
      const int kind = Problem::offset_kind(slot);
      located.offsets[kind] = reinterpret_cast<int64_t*>(offsets.data()) + kind * slots;
      located.token_strides[kind] = problem.strides(slot)[2];
    }
    run(queue, located);
    tensors[kLogSumExp] = theirs;
    const Block workspace = queue.scratch(prepared.workspace_bytes);
    fused_->run(problem, tensors, {located.lengths, located.lengths, located.offsets}, workspace.data(), queue);
    return true;
  });
}

bool AttentionRouter::try_each_document(const Queue& queue, Pass pass, const call::AttentionInputs& in,
                                        Addresses tensors) {
  Statistics ours{static_cast<float*>(tensors[kLogSumExp]), in.shape.queries, 1};
  for (const int64_t tokens : in.document_lengths) {
    const call::AttentionShape shape = in.shape.of_document(tokens);
    const Problem problem = dense_problem(pass, in, shape);
    const auto fused = [&](float* theirs) {
      tensors[kLogSumExp] = theirs;
      return try_dense(queue, problem, shape, tensors);
    };
    if (!with_statistics_as(queue, problem, ours, tokens, fused)) return false;
    ours.data += tokens;
    for (const Slot slot : {kQ, kK, kV, kY, kDy, kDq, kDk, kDv}) {
      if (tensors[slot] == nullptr) continue;
      tensors[slot] =
          static_cast<std::byte*>(tensors[slot]) + tokens * problem.strides(slot)[2] * size_of(problem.dtype);
    }
  }
  return true;
}

/// These reasons may depend on the length of one rank's batch, so each rank gives its own.
bool AttentionRouter::try_dense(const Queue& queue, const Problem& whole, const call::AttentionShape& shape,
                                const Addresses& tensors) {
  const int64_t max_scores = std::min(deterministic_scores(shape), fused_->max_deterministic_scores());
  const Problem piece = whole.pass == Pass::kDeterministicBackward ? piece_of(whole, max_scores) : whole;
  if (piece.heads == 0) {
    return decline(log_,
                   "cuDNN's deterministic backward pass needs too much memory for sequences this long. Shorter "
                   "ones, or leaving out --deterministic, avoid that");
  }
  const FusedAttention::Prepared& prepared = fused_->prepare(piece);
  if (!prepared.refusal.empty()) return decline(log_, "cuDNN refused it: ", prepared.refusal);

  const PaddedTensors padded(queue, whole, shape, tensors);
  const Block query_lengths = sample_lengths(queue, piece, whole.queries);
  const Block key_lengths = sample_lengths(queue, piece, shape.keys);
  const FusedAttention::Lengths lengths{reinterpret_cast<int32_t*>(query_lengths.data()),
                                        reinterpret_cast<int32_t*>(key_lengths.data())};
  const Block workspace = queue.scratch(prepared.workspace_bytes);
  for (int64_t sample = 0; sample < whole.batch; sample += piece.batch) {
    for (int64_t head = 0; head < whole.heads; head += piece.heads) {
      fused_->run(piece, addresses_from(padded.addresses(), whole, sample, head), lengths, workspace.data(), queue);
    }
  }
  padded.copy_results_back();
  return true;
}

bool AttentionRouter::decline(const Logger& log, std::string_view reason, std::string_view detail) {
  const std::string_view key = detail.empty() ? reason : detail;
  if (logged_.contains(key)) return false;
  logged_.emplace(key);
  log.warn(fmt::format("attention runs tiled, which is several times slower, because {}{}", reason, detail));
  return false;
}

void run(const Queue& queue, const call::Attention& c) {
  if (c.in.decodes()) return run_decode(queue, c);
  if (!queue.attention.try_fused(queue, c)) run_tiled(queue, c);
}

void run(const Queue& queue, const call::AttentionBackward& c) {
  if (!queue.attention.try_fused(queue, c)) run_tiled(queue, c);
}

void load_attention(KernelTable& table) {
  add_kernels(table, call::AttentionCalls());
  preload_decode_attention();
  preload_tiled_attention();
  preload_fused_inputs();
}

}  // namespace fsdp::kernels::cuda
