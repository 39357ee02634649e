// Attention as batched matrix products around a softmax.
//
// Heads are first copied apart, so that one batch stride reaches them all, and padded with zeros to aligned sizes. Each
// tile of queries then meets only the keys that causality and the window allow it, so memory is linear in T. Documents
// are masked in the softmax, and the longest acts as a window if the host knows it.
// The queries that share a key are rows of one matrix, so keys and values are never repeated, and the product for their
// gradient sums over the group by itself.
#include <cfloat>
#include <cmath>

#include "kernels/attention/cuda_tiled.h"
#include "kernels/attention/workspace.h"
#include "kernels/cuda/blas.h"
#include "kernels/cuda/rows.cuh"
#include "kernels/elementwise/calls.h"
#include "kernels/math/scalar.h"

namespace fsdp::kernels::cuda {
namespace {

static_assert(kHeadPadding == kWidth<__half>);

using call::KeyRange;
using call::Role;

/// Between a tensor as callers have it, and [B * G, padded T, members, padded D], where a group's members are its query
/// heads, or its one key or value.
struct Layout {
  Layout(const call::AttentionShape& of, Role role)
      : batch(of.batch),
        groups_per_sample(of.groups()),
        members(call::AttentionShape::is_shared(role) ? 1 : of.group_size),
        tokens(of.length(role)),
        head_size(of.head_size),
        sample_stride(of.sample_stride(role)),
        token_stride(of.token_stride(role)),
        length(round_up(tokens, kHeadPadding)),
        size(round_up(head_size, kHeadPadding)) {}

  FSDP_HOST_DEVICE int64_t groups() const { return batch * groups_per_sample; }
  FSDP_HOST_DEVICE int64_t rows() const { return groups() * length * members; }

  /// Where a head's vector for one token lies in the callers' form. `group` counts through the batch.
  FSDP_DEVICE int64_t given_offset(int64_t group, int64_t token, int64_t member) const {
    const int64_t head = group % groups_per_sample * members + member;
    return group / groups_per_sample * sample_stride + token * token_stride + head * head_size;
  }

  /// The same for a place in the padded form. Nothing is left at a place in the padding.
  FSDP_DEVICE Place given(const Place& at) const {
    const int64_t token = at.row / members % length;
    if (token >= tokens) return {};
    return {.offset = given_offset(at.row / members / length, token, at.row % members) + at.column,
            .left = head_size - at.column};
  }

  int64_t batch, groups_per_sample, members, tokens, head_size, sample_stride, token_stride;
  int64_t length, size;  // The tokens and the head size, padded.
};

template <class T>
FSDP_KERNEL split_heads(void* padded, call::In x, Layout layout) {
  const Place at = place_in_matrix(layout.size, kWidth<T>);
  if (at.row >= layout.rows()) return;
  const Place from = layout.given(at);
  store(static_cast<T*>(padded) + at.offset, at.left, widen(load(as<T>(x) + from.offset, from.left)));
}

FSDP_KERNEL join_heads(call::Out y, const void* padded, Layout layout) {
  const Place at = place_in_matrix(layout.size, kFloatWidth);
  if (at.row >= layout.rows()) return;
  const Place to = layout.given(at);
  store(y, to.offset, to.left, widen(load(static_cast<const float*>(padded) + at.offset, at.left)));
}

FSDP_KERNEL mark_documents(KeyRange* ranges, const int32_t* documents, int64_t batch, int64_t keys) {
  if (thread_index() >= batch * keys) return;
  const int64_t start = thread_index() / keys * keys;
  mark_document(ranges + start, documents + start, thread_index() - start, keys);
}

/// The queries of tokens `first` to `end` in every group, against `keys`. A team takes one query.
struct Tile {
  FSDP_HOST_DEVICE int64_t queries() const { return (end - first) * layout.members; }
  FSDP_HOST_DEVICE int64_t rows() const { return layout.groups() * queries(); }
  FSDP_HOST_DEVICE int64_t columns() const { return keys.end - keys.begin; }

  FSDP_DEVICE int64_t group() const { return team_row() / queries(); }
  FSDP_DEVICE int64_t token() const { return first + team_row() % queries() / layout.members; }
  FSDP_DEVICE int64_t member() const { return team_row() % layout.members; }
  /// In log_sum_exp and the dropout mask.
  FSDP_DEVICE int64_t row() const { return (group() * layout.members + member()) * layout.tokens + token(); }
  /// The columns of the tile that the query sees: none if it is padding.
  FSDP_DEVICE KeyRange visible(const call::AttentionShape& shape) const {
    if (token() >= layout.tokens) return {0, 0};
    const KeyRange seen = visible_keys(shape, documents, group() / layout.groups_per_sample, token());
    return {seen.begin - keys.begin, seen.end - keys.begin};
  }

  Layout layout;              // Of y.
  const KeyRange* documents;  // Optional.
  int64_t first, end;
  KeyRange keys;
};

/// Makes the scores before the visible ones minus infinity, as RowShare has made those after them.
FSDP_DEVICE Floats<kFloatWidth> hide_before(KeyRange visible, int64_t column, const Pack<float>& scores) {
  return generate<kFloatWidth>([&](int i) { return column + i < visible.begin ? -INFINITY : scores[i]; });
}

FSDP_DEVICE Floats<kFloatWidth> dropout_factors(const DropoutMask& mask, int64_t row, int64_t column) {
  if (mask.probability == 0) return generate<kFloatWidth>([](int) { return 1.0f; });
  return generate<kFloatWidth>(
      [&](int i) { return math::dropout_factor(mask, row, static_cast<uint32_t>(column + i)); });
}

/// Writes the probabilities after dropout, with zeros for the masked keys.
FSDP_KERNEL softmax(call::Out probabilities, call::In scores, call::Attention c, Tile tile) {
  if (team_row() >= tile.rows()) return;
  const int64_t start = team_row() * tile.columns();
  const int64_t row = tile.row();
  const KeyRange visible = tile.visible(c.in.shape);
  const RowShare<float> share(as<float>(scores) + start, visible.end, -INFINITY);

  float peak = -FLT_MAX;
  const auto raise = [&](int64_t column, const Pack<float>& raw) {
    const Floats<kFloatWidth> s = hide_before(visible, column, raw);
    unroll<kFloatWidth>([&](int i) { peak = fmaxf(peak, s[i]); });
  };
  for_each_pack(visible.end, raise, share);
  peak = team_reduce(peak, Max{});

  float sum = 0;
  const auto add = [&](int64_t column, const Pack<float>& raw) {
    const Floats<kFloatWidth> s = hide_before(visible, column, raw);
    unroll<kFloatWidth>([&](int i) { sum += __expf(s[i] - peak); });
  };
  for_each_pack(visible.end, add, share);
  sum = team_reduce(sum, Sum{});
  if (threadIdx.x == 0 && visible.end > 0) c.log_sum_exp[row] = peak + logf(sum);

  const float inverse = visible.end > 0 ? 1 / sum : 0;
  const auto write = [&](int64_t column, const Pack<float>& raw) {
    const Floats<kFloatWidth> s = hide_before(visible, column, raw);
    const Floats<kFloatWidth> kept = dropout_factors(c.in.dropout, row, tile.keys.begin + column);
    const auto probability = [&](int i) { return __expf(s[i] - peak) * inverse * kept[i]; };
    store(probabilities, start + column, tile.columns() - column, generate<kFloatWidth>(probability));
  };
  for_each_pack(tile.columns(), write, share);
}

/// The operands of softmax_backward. Each output may lie where the input beside it does.
struct ScoreGradients {
  call::Out probabilities;
  call::In scores;
  call::Out dscores;
  call::In dprobabilities;
};

/// With p the probabilities before dropout and g their gradient: dscores = p * (g - sum(p * g)), and that sum is dy .
/// y.
template <class T>
FSDP_KERNEL softmax_backward(ScoreGradients io, call::AttentionBackward c, Tile tile) {
  if (team_row() >= tile.rows()) return;
  const int64_t start = team_row() * tile.columns();
  const int64_t row = tile.row();
  const KeyRange visible = tile.visible(c.in.shape);
  const RowShare<float> scores(as<float>(io.scores) + start, visible.end, -INFINITY);
  const RowShare<float> gradients(as<float>(io.dprobabilities) + start, visible.end);
  const float log_sum_exp = visible.end > 0 ? c.log_sum_exp[row] : 0;

  const int64_t output = tile.layout.given_offset(tile.group(), tile.token(), tile.member());
  float expected = 0;
  for (int64_t i = threadIdx.x; visible.end > 0 && i < tile.layout.head_size; i += blockDim.x) {
    expected = fmaf(static_cast<float>(as<T>(c.dy)[output + i]), static_cast<float>(as<T>(c.y)[output + i]), expected);
  }
  expected = team_reduce(expected, Sum{});

  const auto write = [&](int64_t column, const Pack<float>& raw, const Pack<float>& g) {
    const Floats<kFloatWidth> s = hide_before(visible, column, raw);
    const Floats<kFloatWidth> kept = dropout_factors(c.in.dropout, row, tile.keys.begin + column);
    const Floats<kFloatWidth> p = generate<kFloatWidth>([&](int i) { return __expf(s[i] - log_sum_exp); });
    const int64_t left = tile.columns() - column;
    store(as<T>(io.probabilities) + start + column, left, generate<kFloatWidth>([&](int i) { return p[i] * kept[i]; }));
    store(as<T>(io.dscores) + start + column, left,
          generate<kFloatWidth>([&](int i) { return p[i] * fmaf(g[i], kept[i], -expected); }));
  };
  for_each_pack(tile.columns(), write, scores, gradients);
}

/// Workspace in the padded form.
class Heads {
 public:
  Heads(const Queue& queue, const Layout& layout, DType dtype)
      : layout_(layout), dtype_(dtype), memory_(queue.scratch(layout.rows() * layout.size * size_of(dtype))) {}

  Heads(const Queue& queue, const Layout& layout, const call::In& x) : Heads(queue, layout, x.dtype) {
    launch_threads(FSDP_BY_TYPE(split_heads)[dtype_], packs(), queue, memory_.data(), x, layout_);
  }

  /// From fp32.
  void join(const Queue& queue, const call::Out& y) const {
    launch_threads(join_heads, packs(), queue, y, memory_.data(), layout_);
  }

  void zero(const Queue& queue) const {
    queue.run(call::Zero{memory_.data(), layout_.rows() * layout_.size * size_of(dtype_)});
  }

  /// A matrix for each group, which starts at this token.
  Matrix from(int64_t token) const {
    const Matrix all{memory_.data(), dtype_, layout_.size, layout_.length * layout_.members * layout_.size};
    return all.from(token * layout_.members, 0);
  }

 private:
  int64_t packs() const { return layout_.rows() * packs_in(layout_.size, dtype_); }

  Layout layout_;
  DType dtype_;
  Block memory_;
};

/// Workspace for a tile of scores, which a product writes in fp32, and for what a kernel makes of them in the factors'
/// dtype. If that is fp32 too, the two share memory.
class Scores {
 public:
  Scores(const Queue& queue, const call::AttentionInputs& in) : dtype_(in.qkv.q.dtype) {
    const int64_t numel = tile_scores(in.shape);
    raw_ = queue.scratch(numel * size_of(DType::kFloat32));
    if (dtype_ != DType::kFloat32) rounded_ = queue.scratch(numel * size_of(dtype_));
  }

  call::In raw() const { return {raw_.data()}; }
  call::Out result() const { return {dtype_ == DType::kFloat32 ? raw_.data() : rounded_.data(), dtype_}; }
  Matrix raw(const Tile& tile) const {
    return {raw_.data(), DType::kFloat32, tile.columns(), tile.queries() * tile.columns()};
  }
  Matrix result(const Tile& tile) const {
    return {result().data, dtype_, tile.columns(), tile.queries() * tile.columns()};
  }

 private:
  DType dtype_;
  Block raw_, rounded_;
};

/// The three shapes of product in a tile.
struct TileProducts {
  /// [queries, keys] from [queries, D] and [keys, D].
  void to_scores(const Matrix& c, const Matrix& a, const Matrix& b, float factor = 1) const {
    queue.blas.multiply(queue, {c, a, b.transpose(), tile.queries(), tile.columns(), size(), batch(), factor});
  }
  /// [queries, D] from [queries, keys] and [keys, D].
  void to_queries(const Matrix& c, const Matrix& a, const Matrix& b, float factor = 1) const {
    queue.blas.multiply(queue, {c, a, b, tile.queries(), size(), tile.columns(), batch(), factor});
  }
  /// [keys, D] from [queries, keys] and [queries, D].
  void to_keys(const Matrix& c, const Matrix& a, const Matrix& b, bool add, float factor = 1) const {
    queue.blas.multiply(queue, {c, a.transpose(), b, tile.columns(), size(), tile.queries(), batch(), factor, add});
  }

  int64_t size() const { return tile.layout.size; }
  int64_t batch() const { return tile.layout.groups(); }

  const Queue& queue;
  const Tile& tile;
};

/// Calls `body` for each tile, from the last to the first.
template <class Body>
void for_each_tile(const Queue& queue, const call::AttentionInputs& in, Body body) {
  const call::AttentionShape& shape = in.shape;
  Block ranges;
  if (in.documents != nullptr) ranges = queue.scratch(shape.batch * shape.keys * int64_t{sizeof(KeyRange)});
  auto* documents = reinterpret_cast<KeyRange*>(ranges.data());
  if (documents != nullptr) {
    launch_threads(mark_documents, shape.batch * shape.keys, queue, documents, in.documents, shape.batch, shape.keys);
  }

  const Layout layout(shape, Role::kOutput);
  for (int64_t first = round_up(layout.length, kTileTokens) - kTileTokens; first >= 0; first -= kTileTokens) {
    const int64_t end = std::min(first + kTileTokens, layout.length);
    const KeyRange keys{shape.band(first).begin / kHeadPadding * kHeadPadding,
                        round_up(shape.band(std::min(end, shape.queries) - 1).end, kHeadPadding)};
    const Tile tile{layout, documents, first, end, keys};
    body(tile, TileProducts{queue, tile});
  }
}

}  // namespace

void run_tiled(const Queue& queue, const call::Attention& c) {
  const call::AttentionInputs& in = c.in;
  const Heads q(queue, {in.shape, Role::kQuery}, in.qkv.q);
  const Heads k(queue, {in.shape, Role::kKey}, in.qkv.k);
  const Heads v(queue, {in.shape, Role::kValue}, in.qkv.v);
  const Heads y(queue, {in.shape, Role::kOutput}, DType::kFloat32);
  const Scores p(queue, in);
  for_each_tile(queue, in, [&](const Tile& tile, const TileProducts& multiply) {
    multiply.to_scores(p.raw(tile), q.from(tile.first), k.from(tile.keys.begin), in.scale);
    launch_rows(softmax, tile.rows(), tile.columns(), DType::kFloat32, queue, p.result(), p.raw(), c, tile);
    multiply.to_queries(y.from(tile.first), p.result(tile), v.from(tile.keys.begin));
  });
  y.join(queue, c.y);
}

void run_tiled(const Queue& queue, const call::AttentionBackward& c) {
  const call::AttentionInputs& in = c.in;
  const Heads q(queue, {in.shape, Role::kQuery}, in.qkv.q);
  const Heads k(queue, {in.shape, Role::kKey}, in.qkv.k);
  const Heads v(queue, {in.shape, Role::kValue}, in.qkv.v);
  const Heads dy(queue, {in.shape, Role::kOutput}, c.dy);
  const Heads dq(queue, {in.shape, Role::kQuery}, DType::kFloat32);
  const Heads dk(queue, {in.shape, Role::kKey}, DType::kFloat32);
  const Heads dv(queue, {in.shape, Role::kValue}, DType::kFloat32);
  const Scores p(queue, in);
  const Scores ds(queue, in);
  // Without a window the last tile has every key, and so it starts the sums for dk and dv.
  bool add = in.shape.window > 0;
  if (add) {
    dk.zero(queue);
    dv.zero(queue);
  }
  for_each_tile(queue, in, [&](const Tile& tile, const TileProducts& multiply) {
    const int64_t query = tile.first, key = tile.keys.begin;
    multiply.to_scores(p.raw(tile), q.from(query), k.from(key), in.scale);
    multiply.to_scores(ds.raw(tile), dy.from(query), v.from(key));
    launch_rows(FSDP_BY_TYPE(softmax_backward)[c.y.dtype], tile.rows(), tile.columns(), DType::kFloat32, queue,
                ScoreGradients{p.result(), p.raw(), ds.result(), ds.raw()}, c, tile);
    multiply.to_queries(dq.from(query), ds.result(tile), k.from(key), in.scale);
    multiply.to_keys(dk.from(key), ds.result(tile), q.from(query), add, in.scale);
    multiply.to_keys(dv.from(key), p.result(tile), dy.from(query), add);
    add = true;
  });
  dq.join(queue, c.dqkv.q);
  dk.join(queue, c.dqkv.k);
  dv.join(queue, c.dqkv.v);
}

void preload_tiled_attention() {
  preload(FSDP_BY_TYPE(split_heads), join_heads, mark_documents, softmax, FSDP_BY_TYPE(softmax_backward));
}

}  // namespace fsdp::kernels::cuda
