// The frequencies of rotary position embeddings (RoPE), with the scalings that extend a model's context.
#pragma once

#include <variant>

#include "fsdp/models/config.h"
#include "fsdp/nn/transformer.h"

namespace fsdp::models {

struct RopeOptions {
  /// All frequencies are divided by `factor`.
  struct Linear {};
  /// A pair that makes fewer than `low_frequency_factor` rotations within `original_context` is scaled in full, and one
  /// that makes more than `high_frequency_factor` is not scaled. The pairs between them get a blend.
  struct Llama3 {
    double original_context, low_frequency_factor, high_frequency_factor;
  };
  /// YaRN does the like between `beta_slow` and `beta_fast` rotations, but blends by the pair's index.
  struct Yarn {
    double original_context, beta_fast = 32, beta_slow = 1;
    bool truncate = true;  // The blend then starts and ends at whole pairs.
  };
  /// LongRoPE divides each pair's frequency by a factor of its own, which is the long one in a sequence that is longer
  /// than `original_context`.
  struct LongRope {
    int64_t original_context;
    std::vector<double> short_factors, long_factors;
  };

  /// Returns how many elements of a head are rotated.
  int64_t rotated(int64_t head_size) const { return static_cast<int64_t>(static_cast<double>(head_size) * share); }

  double theta = 10000;
  double factor = 1;
  std::variant<Linear, Llama3, Yarn, LongRope> scaling{};
  double amplitude = 1;  // It multiplies the rotated elements, and is transformers' attention_factor.
  double share = 1;      // Less than 1 gives partial RoPE.
};

/// What a family's RoPE does otherwise than Llama's.
struct RopeDialect {
  bool partial = false;         // The family heeds partial_rotary_factor.
  bool long_rope_only = false;  // The family has no other scaling, and its old configs call that su or yarn.
};

/// Reads RoPE as transformers 4 or 5 spells it, and refuses a rope_type or a key that it lacks.
RopeOptions read_rope_options(const Config& config, const RopeDialect& dialect = {});
/// The same for the object `rope`, which is one of several that the config has. `theta` is its default.
RopeOptions read_rope_options(const Config& config, const Config& rope, double theta, const RopeDialect& dialect = {});

/// Returns the frequency of each rotated pair, in radians per position, in a sequence of `length` tokens.
std::vector<double> rope_frequencies(const RopeOptions& options, int64_t head_size, int64_t length = 0);
nn::RopeTable make_rope_table(const RopeOptions& options, int64_t head_size);

}  // namespace fsdp::models
