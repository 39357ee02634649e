// The gated delta rule. For each value head, with the state S a matrix of key size by value size, a token does this:
//
//     S = exp(log_decay) S        S += k beta (v - S'k)'        y = S'q
//
// The chunked form does it for a chunk of tokens at once, in matmuls. With a row for each token, S the state before the
// chunk, and * an element-wise product in which a column stands for every column:
//
//     decay[i][j]   what is left at token i of what token j wrote, and 0 for j > i
//     from_start    what is left of S at each token
//     to_end        the last row of decay, as a column
//     solver      = inverse(I + beta * decay * KK' below the diagonal)
//     U           = solver (beta * (V - from_start * KS))
//     Y           = from_start * QS + (decay * QK') U
//     next S      = from_start[last] S + K' (to_end * U)
//
// Each decay is the exponential of a sum over the tokens that it spans, and never of a difference of such sums. So
// nothing overflows or cancels, however negative log_decay is. Likewise, the gradient of a token's log_decay adds only
// the terms that span the token.
#pragma once

#include <algorithm>
#include <cmath>

#include "kernels/call.h"
#include "kernels/sequences.h"

namespace fsdp::kernels::call {

/// The tokens of a whole chunk. The work within a chunk grows with it, and the memory of backward shrinks.
inline constexpr int64_t kDeltaChunk = 32;
/// A block of a GPU keeps this many rows of a state in registers.
inline constexpr int64_t kMostDeltaKeySize = 128;
/// Queries and keys are divided by the root of this plus their sum of squares.
inline constexpr float kDeltaNormEpsilon = 1e-6F;

/// Consecutive tokens of one document. Chunks count from the document's start, so only its last can be short.
struct DeltaChunk {
  FSDP_HOST_DEVICE int64_t end() const { return index + size; }

  int64_t index, token;  // Its first token, in its row and in the batch.
  int size;
  bool first, last;  // In its document.
};

/// What forward and backward share.
struct DeltaRuleInputs {
  /// The value heads that share a query head and a key head.
  FSDP_HOST_DEVICE int64_t group_size() const { return value_heads / key_heads; }
  FSDP_HOST_DEVICE int64_t value_width() const { return value_heads * value_size; }
  FSDP_HOST_DEVICE int64_t qkv_width() const { return 2 * key_heads * key_size + value_width(); }
  /// The length that a query is scaled to. That of a key is 1.
  FSDP_HOST_DEVICE float query_length() const { return 1 / sqrtf(static_cast<float>(key_size)); }

  // These return where a head of a token lies: in qkv, in y, and in log_decay or beta.

  FSDP_HOST_DEVICE int64_t query_at(int64_t token, int64_t head) const { return token * qkv_width() + head * key_size; }
  FSDP_HOST_DEVICE int64_t key_at(int64_t token, int64_t head) const { return query_at(token, key_heads + head); }
  FSDP_HOST_DEVICE int64_t value_at(int64_t token, int64_t head) const {
    return query_at(token, 2 * key_heads) + head * value_size;
  }
  FSDP_HOST_DEVICE int64_t output_at(int64_t token, int64_t head) const { return gate_at(token, head) * value_size; }
  FSDP_HOST_DEVICE int64_t gate_at(int64_t token, int64_t head) const { return token * value_heads + head; }
  /// Returns where a head of a row lies in a carried state.
  FSDP_HOST_DEVICE int64_t state_at(int64_t row, int64_t head) const {
    return (row * value_heads + head) * key_size * value_size;
  }

  /// Returns the chunk that holds a token.
  FSDP_HOST_DEVICE DeltaChunk chunk_of(int64_t row, int64_t index) const {
    const int64_t position = sequences.position(row, index) / kDeltaChunk * kDeltaChunk;
    const int64_t begin = index - sequences.position(row, index) + position;
    int64_t end = std::min(begin + kDeltaChunk, sequences.length);
    while (sequences.position(row, end - 1) != position + (end - 1 - begin)) --end;
    const bool last = end == sequences.length || sequences.position(row, end) == 0;
    return {begin, sequences.token(row, begin), static_cast<int>(end - begin), position == 0, last};
  }

  /// The FLOPs of so many matmuls with a state, and of so many within a chunk over the keys and over the values.
  double flops(int with_state, int within_chunk) const {
    const int64_t each = with_state * key_size * value_size + within_chunk * kDeltaChunk * (key_size + value_size);
    return 2 * static_cast<double>(sequences.tokens() * value_heads) * static_cast<double>(each);
  }

  In qkv;
  const float *log_decay, *beta;
  Sequences sequences;
  int64_t key_heads, value_heads, key_size, value_size;
};

struct DeltaRule {
  static constexpr const char* kName = "delta_rule";
  double flops() const { return in.flops(3, 2); }
  int64_t cpu_workspace(const cpu::Context& context) const;
  int64_t cuda_workspace() const;

  Out y;         // Never added to.
  float* state;  // Optional, and only without positions.
  DeltaRuleInputs in;
};

/// One token of each row, by the recurrence itself.
struct DeltaRuleStep {
  static constexpr const char* kName = "delta_rule_step";
  int64_t cpu_workspace(const cpu::Context& context) const;
  int64_t cuda_workspace() const;

  Out y;  // Never added to.
  float* state;
  DeltaRuleInputs in;
};

/// It computes the state before each chunk again, so forward keeps nothing but its inputs.
struct DeltaRuleBackward {
  static constexpr const char* kName = "delta_rule_backward";
  double flops() const { return in.flops(8, 5); }
  int64_t cpu_workspace(const cpu::Context& context) const;
  int64_t cuda_workspace() const;

  Out dqkv;  // Never added to.
  float *dlog_decay, *dbeta;
  In dy;
  DeltaRuleInputs in;
};

using DeltaRuleCalls = List<DeltaRule, DeltaRuleStep, DeltaRuleBackward>;

}  // namespace fsdp::kernels::call
