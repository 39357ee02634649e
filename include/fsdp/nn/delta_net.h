// Gated DeltaNet, the linear attention of Qwen3.5. In place of keys and values that grow with the context, each head
// keeps one matrix, its state, which maps keys to values. A token decays the state, corrects it towards its own value,
// and reads it with its query.
#pragma once

#include "fsdp/nn/layers.h"
#include "fsdp/nn/transformer.h"

namespace fsdp::nn {

class DeltaNetCache;

/// SiLU of a causal depthwise convolution. x is [batch, length, channels], and the weight is [channels, 1, size] as in
/// PyTorch's Conv1d, with a size from 1 to 8. What lies before a document, or before a row, counts as zeros.
Variable causal_conv1d_silu(const Variable& x, const Variable& weight, const Documents& documents = {},
                            DeltaNetCache* cache = nullptr);

/// The heads of queries and keys. Each serves a group of consecutive value heads.
struct KeyHeads {
  int64_t count;
  int64_t size;  // From 1 to 128.
};

/// The gated delta rule, in its chunked form. Each value head has a state S, which is zeros at the start of a document.
/// With q and k normalised to length 1, each token does this in fp32:
///
///     S = exp(log_decay) * S;   S += outer(k, beta * (v - k S));   y = q S / sqrt(key head size)
///
/// qkv is [batch, length, width]: a token's query heads, then its key heads, then its value heads. `log_decay`, which
/// is at most 0, and `beta` are [batch, length, value heads]. The result has the shape and the dtype of the values.
Variable gated_delta_rule(const Variable& qkv, const Variable& log_decay, const Variable& beta, const KeyHeads& heads,
                          const Documents& documents = {}, DeltaNetCache* cache = nullptr);

/// What one layer remembers, so that inference can go on a few tokens at a time: the last inputs of its convolution,
/// and its states. Its size does not grow with the context, and it cannot forget single tokens. It takes its batch size
/// from its first use, needs NoGrad, and excludes Documents. Assign `{}` to it to start again.
class DeltaNetCache {
 public:
  DeltaNetCache() = default;
  DeltaNetCache(DeltaNetCache&& other) noexcept { *this = std::move(other); }
  DeltaNetCache& operator=(DeltaNetCache&& other) noexcept;

 private:
  friend Variable causal_conv1d_silu(const Variable& x, const Variable& weight, const Documents& documents,
                                     DeltaNetCache* cache);
  friend Variable gated_delta_rule(const Variable& qkv, const Variable& log_decay, const Variable& beta,
                                   const KeyHeads& heads, const Documents& documents, DeltaNetCache* cache);

  Variable history_;  // [batch, convolution size - 1, channels].
  Variable states_;   // [batch, value heads, key head size, value head size], in fp32.
};

class CausalConv1dSilu : public Module {
 public:
  CausalConv1dSilu(int64_t channels, int64_t size);

  Variable forward(const Variable& x, const Documents& documents = {}, DeltaNetCache* cache = nullptr) const {
    return causal_conv1d_silu(x, weight, documents, cache);
  }

  Parameter weight;
};

struct GatedDeltaNetOptions {
  int64_t width, key_heads, value_heads, key_head_size, value_head_size, convolution_size = 4;
  float norm_epsilon = 1e-6F;
  /// The first values of the projections.
  Init init = Init::normal(0.02F);
};

/// The layer, with the parameters of transformers' Qwen3_5GatedDeltaNet. It takes and returns [batch, length, width].
class GatedDeltaNet : public Module {
 public:
  explicit GatedDeltaNet(const GatedDeltaNetOptions& options);

  Variable forward(const Variable& x, const Documents& documents = {}, DeltaNetCache* cache = nullptr) const;

  Handle<Linear> in_proj_qkv, in_proj_z, in_proj_b, in_proj_a;
  Handle<CausalConv1dSilu> conv1d;
  Parameter dt_bias, a_log;  // The second is named "A_log".
  Handle<RmsNorm> norm;
  Handle<Linear> out_proj;

 private:
  GatedDeltaNetOptions options_;
};

}  // namespace fsdp::nn
