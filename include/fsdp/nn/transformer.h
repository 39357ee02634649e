// The operations and layers of transformers. A Llama block is:
//
//     const Variable h = attention_norm(input);
//     const Variable q = nn::rope(query(h), angles), k = nn::rope(key(h), angles), v = value(h);
//     const Variable x = input + out(nn::attention(q, k, v, {.heads = 32}));
//     const Variable m = mlp_norm(x), g = gate(m);
//     return x + down(nn::swiglu(g, up(m)));
//
// Queries, keys and values are [batch, length, heads * head size], as linear layers give them.
#pragma once

#include <limits>
#include <optional>
#include <span>
#include <vector>

#include "fsdp/core/operations.h"
#include "fsdp/nn/documents.h"
#include "fsdp/nn/module.h"

namespace fsdp::nn {

/// x / sqrt(mean(x^2) + epsilon) * (offset + weight), for each row. Gemma and Qwen3.5 have an offset of 1.
Variable rms_norm(const Variable& x, const Variable& weight, float epsilon = 1e-6F, float offset = 0);

class RmsNorm : public Module {
 public:
  explicit RmsNorm(int64_t width, float epsilon = 1e-6F, float offset = 0)
      : weight(add_parameter("weight", {width}, Init::constant(1 - offset))), epsilon_(epsilon), offset_(offset) {}

  Variable forward(const Variable& x) const { return rms_norm(x, weight, epsilon_, offset_); }

  Parameter weight;

 private:
  float epsilon_, offset_;
};

/// A gated linear unit: function(gate) * up. Different dtypes give fp32.
Variable glu(const Variable& gate, const Variable& up, Gate function);
/// The same, where the first half of each row is the gate, and the second is up.
Variable glu(const Variable& gate_and_up, Gate function);
inline Variable swiglu(const Variable& gate, const Variable& up) { return glu(gate, up, Gate::kSilu); }

/// The cosines and sines of some positions, on a device. A RopeTable makes them, usually once for all the blocks of a
/// forward pass. They are a cheap handle, and stay in fp32 when a sharded module casts its inputs.
class RopeAngles {
 private:
  friend class RopeTable;
  friend Variable rope(const Variable& x, const RopeAngles& angles);
  RopeAngles(Variable values, int64_t head_size) : values_(std::move(values)), head_size_(head_size) {}

  Variable values_;
  int64_t head_size_;
};

/// The angles of rotary position embeddings (RoPE). Each position's angles are computed on the host, in fp64, when they
/// are first needed, so a long context costs nothing until it is used.
class RopeTable {
 public:
  /// Pair i has the frequency theta^(-2i / rotated). `rotated` is the head size, or less for partial RoPE.
  explicit RopeTable(int64_t head_size, double theta = 10000, std::optional<int64_t> rotated = {});
  /// Takes each pair's frequency, in radians per position. Fewer than head_size / 2 give partial RoPE. The rotated
  /// elements are also multiplied by `amplitude`, which YaRN calls the attention factor.
  static RopeTable from_frequencies(int64_t head_size, std::vector<double> frequencies, double amplitude = 1);

  /// As in LongRoPE, a sequence or document of more than `length` tokens gets these frequencies at all its positions.
  void use_beyond(int64_t length, std::vector<double> frequencies);
  /// Returns whether the first tokens of a sequence keep their angles while it grows from one length to the other.
  bool agrees(int64_t shorter, int64_t longer) const { return &rows_for(shorter) == &rows_for(longer); }

  /// Every sequence of the batch has the positions `offset` to `offset + length`.
  RopeAngles angles(Context& context, int64_t length, int64_t offset = 0) const;
  /// `positions` is int32, [batch, length] or [length], and each is from 0 to below `limit`. As with the ids of an
  /// embedding, any other is an error on the CPU, and gives NaN on a GPU.
  RopeAngles angles(const Variable& positions, int64_t limit) const;
  /// The positions of tokens of [batch, length] start from 0 in each document, or without those in each row.
  RopeAngles angles(const Variable& tokens, const Documents& documents) const;

 private:
  /// A row holds a position's cosines, and then its sines.
  struct Rows {
    std::span<const float> read(int64_t first, int64_t count, double amplitude) const;

    std::vector<double> frequencies;
    mutable std::vector<float> known{};
  };

  const Rows& rows_for(int64_t length) const { return length > short_length_ ? long_rows_ : rows_; }
  int64_t row_size() const { return 2 * std::ssize(rows_.frequencies); }

  int64_t head_size_;
  double amplitude_ = 1;
  int64_t short_length_ = std::numeric_limits<int64_t>::max();
  Rows rows_, long_rows_;
};

/// Rotates each head of queries or keys by the angles of its position. With P frequencies, element i is paired with
/// element i + P, as in transformers, and the elements from 2 * P on are unchanged.
Variable rope(const Variable& x, const RopeAngles& angles);

class KvCache;

/// A query sees the keys that `causal`, `window` and `documents` all allow. Where there are fewer queries than keys,
/// the queries have the last positions.
struct AttentionOptions {
  /// The number of query heads, which must be given. Keys and values may have fewer heads, each of which then serves a
  /// group of consecutive query heads (grouped-query attention, GQA).
  int64_t heads = 0;
  /// A query sees no key that comes after it.
  bool causal = true;
  /// The factor on the scores. The default is 1 / sqrt(head size).
  std::optional<float> scale{};
  /// A sliding window: a query sees only the keys that are fewer than this many positions away.
  std::optional<int64_t> window{};
  /// For records that are packed end to end: a query sees only its own document. With a cache, the documents cover the
  /// cached keys too.
  Documents documents{};
  /// The probability of dropping each attention weight.
  float dropout = 0;
  /// The keys and values are appended to this cache, and the queries attend to all that it holds. It needs NoGrad.
  KvCache* cache = nullptr;
};

/// softmax(scale * q * k^T) * v for each head, in memory linear in the length. The result has the shape of q.
Variable attention(const Variable& q, const Variable& k, const Variable& v, const AttentionOptions& options);

/// The keys and values that one attention layer has seen, so that inference can go on a few tokens at a time.
/// It takes its batch size, width and dtype from the first of them, and doubles its memory when that is full.
class KvCache {
 public:
  KvCache() = default;
  /// The cache will not grow until it holds more than `capacity` tokens for each sequence.
  explicit KvCache(int64_t capacity);
  KvCache(KvCache&& other) noexcept { *this = std::move(other); }
  KvCache& operator=(KvCache&& other) noexcept;

  /// The tokens held for each sequence, which is also the position of the next one.
  int64_t length() const { return length_; }
  /// Forgets all but the first `length` tokens. An empty cache takes any batch again.
  void truncate(int64_t length);

 private:
  friend Variable attention(const Variable& q, const Variable& k, const Variable& v, const AttentionOptions& options);
  /// Writes k and v after the tokens that are held, without counting them yet.
  void write(const Variable& k, const Variable& v);

  Variable keys_, values_;  // Each is [batch, capacity, width].
  int64_t capacity_ = 0;
  int64_t length_ = 0;
};

}  // namespace fsdp::nn
