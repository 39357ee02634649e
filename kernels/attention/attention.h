// Scaled dot-product attention, in memory linear in the lengths.
#pragma once

#include <optional>
#include <vector>

#include "kernels/operation.h"

namespace fsdp::kernels {

/// Queries, keys and values, or their gradients. There are H query heads of size D, and each of G groups of
/// consecutive query heads shares a key head and a value head.
struct Qkv {
  /// q is [B, T, H * D], and k and v are [B, S, G * D].
  Qkv(Tensor queries, Tensor keys, Tensor values) : q(std::move(queries)), k(std::move(keys)), v(std::move(values)) {}
  /// One tensor of [B, T, (H + 2 * G) * D] holds each token's queries, then its keys, then its values. S is then T.
  Qkv(Tensor all) : packed(std::move(all)) {}  // NOLINT(google-explicit-constructor)

  Tensor q, k, v, packed;
};

/// Query t has the position S - T + t, and sees the keys that `causal`, `window` and `documents` all allow.
struct AttentionSettings {
  /// It applies to the probabilities, seen as a matrix of B * H * T rows and S columns.
  DropoutMask dropout;
  bool causal = true;
  std::optional<float> scale;     // The default is 1 / sqrt(D).
  std::optional<int64_t> window;  // A query sees the keys that are fewer than this many positions away.
  Tensor documents;               // Optional: int32, [B, S]. A query sees only its own run of equal values.
  /// For a KV cache, in forward only: S is this, and the later rows of k and v are not read.
  std::optional<int64_t> keys;
  /// Optional: the length of each document, if B is 1 and `documents` counts them from 0. The work of a GPU then
  /// follows these lengths and not S, and can go to its fused kernels.
  std::vector<int64_t> document_lengths;
};

/// y is [B, T, H * D]. log_sum_exp is fp32, [B, H, T], in natural logarithms.
void attention(Executor on, const Tensor& y, const Tensor& log_sum_exp, const Qkv& qkv,
               const AttentionSettings& settings);
/// `dqkv` has the form of `qkv`, and is overwritten.
void attention_backward(Executor on, const Qkv& dqkv, const Tensor& dy, const Tensor& y, const Tensor& log_sum_exp,
                        const Qkv& qkv, const AttentionSettings& settings);

}  // namespace fsdp::kernels
