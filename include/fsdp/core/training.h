// How gradients travel between ranks and are measured.
#pragma once

#include <cstdint>
#include <string_view>

namespace fsdp {

/// How far a backward pass reduces its gradients during gradient accumulation. The next pass with kAll, or the
/// optimizer's step, completes what is left.
enum class Sync : uint8_t {
  kAll,
  kShardGroup,  // Gradients reach the shards, but not HSDP's replicas. This costs no memory.
  kNone,        // Nothing is reduced (no_sync). Every rank keeps whole gradients, as without sharding.
};

enum class Reduction : uint8_t { kSum, kMax };

/// The 2-norm, the 1-norm or the infinity norm of all gradients, taken as one vector.
enum class Norm : uint8_t { kTwo, kOne, kMax };

/// The ranks' gradients are divided by `pre`, summed, and divided by `post`. Sums are formed in fp32, so the split
/// matters only where fp32 gradients travel as fp16: `pre` then keeps them from overflowing on the way.
struct DivideFactors {
  /// Returns the factors for a mean, with `pre` near the square root of the number of ranks.
  static constexpr DivideFactors mean(int ranks) {
    int first = 1;
    while (ranks % first == 0 && first * first < ranks) first *= 2;
    return {static_cast<float>(first), static_cast<float>(ranks) / static_cast<float>(first)};
  }

  bool operator==(const DivideFactors&) const = default;

  float pre = 1;
  float post = 1;
};

/// Where a unit is in a step. It is kBackwardPre from the start of its backward, and kBackwardPost from its reduction
/// until all of backward ends. A frozen unit has no reduction.
enum class TrainingState : uint8_t { kIdle, kForward, kBackwardPre, kBackwardPost, kSummoned };

std::string_view to_string(TrainingState state);

}  // namespace fsdp
