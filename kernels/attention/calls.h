#pragma once

#include <algorithm>
#include <span>

#include "kernels/call.h"

namespace fsdp::kernels::call {

/// What a tensor is to attention. A gradient has the role of its tensor.
enum class Role : uint8_t { kQuery, kKey, kValue, kOutput };

/// The keys from `begin` up to `end`.
struct KeyRange {
  FSDP_HOST_DEVICE KeyRange within(KeyRange other) const {
    return {std::max(begin, other.begin), std::min(end, other.end)};
  }

  int64_t begin, end;
};

/// The sizes of a call, the layout of its tensors, and the part of its mask that does not depend on values.
struct AttentionShape {
  static FSDP_HOST_DEVICE bool is_shared(Role role) { return role == Role::kKey || role == Role::kValue; }

  FSDP_HOST_DEVICE int64_t groups() const { return heads / group_size; }
  FSDP_HOST_DEVICE int64_t length(Role role) const { return is_shared(role) ? keys : queries; }
  /// The elements of one token.
  FSDP_HOST_DEVICE int64_t width(Role role) const { return (is_shared(role) ? groups() : heads) * head_size; }
  FSDP_HOST_DEVICE int64_t token_stride(Role role) const {
    return packed && role != Role::kOutput ? width(Role::kQuery) + 2 * width(Role::kKey) : width(role);
  }
  FSDP_HOST_DEVICE int64_t sample_stride(Role role) const {
    return (is_shared(role) ? key_rows : queries) * token_stride(role);
  }

  FSDP_HOST_DEVICE int64_t position_of(int64_t query) const { return keys - queries + query; }
  /// The keys that causality and the window allow a query. Neither end ever falls from one query to the next, and the
  /// ranges of neighbouring queries leave no gap. Both facts still hold within documents.
  FSDP_HOST_DEVICE KeyRange band(int64_t query) const {
    const int64_t position = position_of(query);
    if (window == 0) return {0, causal ? position + 1 : keys};
    return KeyRange{position - window + 1, position + (causal ? 1 : window)}.within({0, keys});
  }
  /// The most keys that `count` consecutive queries see between them.
  int64_t reach(int64_t count) const {
    return window == 0 ? keys : std::min(keys, count + (causal ? 1 : 2) * (window - 1));
  }
  /// The FLOPs of one matmul over the band.
  double matmul_flops() const;
  /// The shape of one document of a batch of one, as if it were alone.
  AttentionShape of_document(int64_t tokens) const {
    AttentionShape one = *this;
    one.queries = one.keys = one.key_rows = tokens;
    one.window = window < tokens ? window : 0;
    return one;
  }

  int64_t batch, queries, keys, heads, head_size;
  int64_t group_size;  // The query heads that share a key head and a value head.
  int64_t key_rows;    // The tokens that k and v have room for, which in a KV cache are more than `keys`.
  bool packed;         // Whether queries, keys and values lie side by side in one tensor.
  bool causal;
  int64_t window;  // It is 0 where no window hides a key. The longest document acts as one, if it is known.
};

/// The first elements of the queries, the keys and the values, or of their gradients.
template <class Operand>
struct Parts {
  Operand q, k, v;
};

/// What forward and backward share.
struct AttentionInputs {
  /// The FLOPs of one matmul. Only documents whose lengths the host knows lower them.
  double matmul_flops() const;
  /// Whether each sequence has one query, as in generation. Forward then reads keys and values where they lie.
  bool decodes() const { return shape.queries == 1 && documents == nullptr && dropout.probability == 0; }
  int64_t longest_document() const { return std::ranges::max(document_lengths); }

  Parts<In> qkv;
  const int32_t* documents;  // Optional.
  AttentionShape shape;
  float scale;
  DropoutMask dropout;
  /// These are on the host. They are empty unless they are known and there is a query for each key.
  std::span<const int64_t> document_lengths;
};

/// If a document begins at `key`, this gives each of its keys the document's range. Both arrays are one sample's.
FSDP_HOST_DEVICE inline void mark_document(KeyRange* ranges, const int32_t* documents, int64_t key, int64_t keys) {
  if (key > 0 && documents[key - 1] == documents[key]) return;
  int64_t end = key + 1;
  while (end < keys && documents[end] == documents[key]) ++end;
  for (int64_t each = key; each < end; ++each) ranges[each] = {key, end};
}

/// The keys that a query sees. `ranges` is null, or holds what mark_document gives for the whole batch.
FSDP_HOST_DEVICE inline KeyRange visible_keys(const AttentionShape& shape, const KeyRange* ranges, int64_t sample,
                                              int64_t query) {
  const KeyRange band = shape.band(query);
  return ranges == nullptr ? band : band.within(ranges[sample * shape.keys + shape.position_of(query)]);
}

struct Attention {
  static constexpr const char* kName = "attention";
  double flops() const { return 2 * in.matmul_flops(); }
  int64_t cpu_workspace(const cpu::Context& context) const;
  int64_t cuda_workspace() const;

  Out y;  // Never added to.
  float* log_sum_exp;
  AttentionInputs in;
};

struct AttentionBackward {
  static constexpr const char* kName = "attention_backward";
  double flops() const { return 5 * in.matmul_flops(); }
  int64_t cpu_workspace(const cpu::Context& context) const;
  int64_t cuda_workspace() const;

  Parts<Out> dqkv;  // Never added to.
  In dy, y;
  const float* log_sum_exp;
  AttentionInputs in;
};

using AttentionCalls = List<Attention, AttentionBackward>;

}  // namespace fsdp::kernels::call
