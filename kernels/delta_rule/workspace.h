// The sizes that the delta rule's kernels share with the declaration of their workspace. They follow from the batch's
// shape alone, whatever documents it holds, so no batch takes more than the largest that a plan has seen.
//
// Backward keeps the state before each chunk that is not its document's first. A whole chunk comes before each such
// chunk, so no two begin within one aligned window of kDeltaChunk tokens, and each window has room for one state.
#pragma once

#include "kernels/cpu/workspace.h"
#include "kernels/delta_rule/calls.h"

namespace fsdp::kernels::cpu {

/// Wide rows lie an odd number of cache lines apart, so that a column lies in every set of the cache.
inline int64_t delta_stride(int64_t columns) {
  return columns <= call::kDeltaChunk ? call::kDeltaChunk : round_up(columns, kCacheLineFloats) | kCacheLineFloats;
}

/// What a thread holds for one key head of one row: states for its value heads, and the matrices of a chunk.
struct DeltaScratch {
  static DeltaScratch step(const call::DeltaRuleInputs& in) { return {in, 0, 3}; }
  static DeltaScratch forward(const call::DeltaRuleInputs& in) { return {in, 1, 12}; }
  static DeltaScratch backward(const call::DeltaRuleInputs& in) {
    return {in, ceil_div(in.sequences.length, call::kDeltaChunk), 25};
  }

  int64_t items() const { return in.sequences.batch * in.key_heads; }
  /// What an item costs, for Context::workers.
  int64_t cost() const { return in.sequences.length * in.group_size() * in.key_size * in.value_size; }

  int64_t state_floats() const { return in.key_size * delta_stride(in.value_size); }
  int64_t all_state_floats() const { return states * in.group_size() * state_floats(); }
  int64_t floats() const {
    return all_state_floats() + matrices * call::kDeltaChunk * delta_stride(std::max(in.key_size, in.value_size));
  }
  int64_t bytes(const Context& context) const;

  const call::DeltaRuleInputs& in;
  int64_t states;  // For each value head.
  int64_t matrices;
};

}  // namespace fsdp::kernels::cpu

namespace fsdp::kernels::cuda::delta {

/// A matrix of fp32 for each head, in workspace. It is stored in strips of kDeltaChunk columns, padded with zeros, so
/// that any square tile is contiguous.
struct Array {
  FSDP_HOST_DEVICE float* at(int head, int strip, int64_t row) const {
    return data + ((head * strips + strip) * rows + row) * call::kDeltaChunk;
  }

  float* data;
  int64_t rows;
  int strips;
};

/// The matrices of a chunk that have a column for each of its tokens. They lie side by side.
enum Square : uint8_t { kDecay, kSolver, kScores, kOverlaps, kSquares };

enum class Pass : uint8_t { kStep, kForward, kBackward };

/// The rows of an array are tokens, unless a comment says otherwise.
struct Arrays {
  /// Lays out the arrays that a pass needs from `memory` on. Without memory it only counts their bytes.
  Arrays(const call::DeltaRuleInputs& in, Pass pass, std::byte* memory = nullptr);

  Array directions{};             // The query heads and then the key heads, normalised.
  float* norm_factors = nullptr;  // [tokens, those heads].
  Array squares{};
  float* from_start = nullptr;  // [tokens, value heads].
  Array states{}, dstates{};    // Each window of tokens has the rows of one state.
  Array updates{};              // U.
  Array dresiduals{};           // The gradient of beta * (V - from_start * KS).
  Array dqueries{}, dkeys{};    // What each value head adds to the gradients of its directions.
  int64_t bytes = 0;
};

}  // namespace fsdp::kernels::cuda::delta
