// Attention as batched matrix products around a softmax.
//
// Heads are first copied apart, so that one batch stride reaches them all, and padded with zeros to aligned sizes. Each
// tile of queries then meets only the keys up to its end: the masked half is skipped, and memory is linear in T.
// The queries that share a key are rows of one matrix, so keys and values are never repeated, and the product for their
// gradient sums over the group by itself.
#include <cfloat>
#include <cmath>

#include "kernels/attention/cuda_tiled.h"
#include "kernels/attention/workspace.h"
#include "kernels/cuda/blas.h"
#include "kernels/cuda/rows.cuh"
#include "kernels/math/scalar.h"

namespace fsdp::kernels::cuda {
namespace {

static_assert(kHeadPadding == kWidth<__half>);
constexpr int kCount = kWidth<float>;

/// The parts of qkv, and y.
enum class Role : uint8_t { kQuery, kKey, kValue, kOutput };

/// Between one part as callers have it, and [B * G, padded T, members, padded D], where a group's members are its query
/// heads, or its one key or value.
struct Layout {
  Layout(const call::AttentionShape& of, Role role)
      : shape(of),
        groups_per_sample(of.groups()),
        members(role == Role::kKey || role == Role::kValue ? 1 : of.group_size),
        first_head(role == Role::kKey     ? of.heads
                   : role == Role::kValue ? of.heads + of.groups()
                                          : 0),
        token_stride(role == Role::kOutput ? of.heads * of.head_size : of.packed_width()),
        length(round_up(of.length, kHeadPadding)),
        size(round_up(of.head_size, kHeadPadding)) {}

  FSDP_HOST_DEVICE int64_t groups() const { return shape.batch * groups_per_sample; }
  FSDP_HOST_DEVICE int64_t rows() const { return groups() * length * members; }

  /// Where a head's vector for one token lies in the callers' form. `group` counts through the batch.
  FSDP_DEVICE int64_t packed_offset(int64_t group, int64_t token, int64_t member) const {
    const int64_t head = first_head + group % groups_per_sample * members + member;
    return (group / groups_per_sample * shape.length + token) * token_stride + head * shape.head_size;
  }

  /// The same for a place in the padded form. Nothing is left at a place in the padding.
  FSDP_DEVICE Place packed(const Place& at) const {
    const int64_t token = at.row / members % length;
    if (token >= shape.length) return {};
    return {.offset = packed_offset(at.row / members / length, token, at.row % members) + at.column,
            .left = shape.head_size - at.column};
  }

  call::AttentionShape shape;
  int64_t groups_per_sample, members, first_head, token_stride, length, size;
};

template <class T>
FSDP_KERNEL split_heads(void* padded, call::In x, Layout layout) {
  const Place at = place_in_matrix(layout.size, kWidth<T>);
  if (at.row >= layout.rows()) return;
  const Place from = layout.packed(at);
  store(static_cast<T*>(padded) + at.offset, at.left, widen(load(as<T>(x) + from.offset, from.left)));
}

FSDP_KERNEL join_heads(call::Out y, const void* padded, Layout layout) {
  const Place at = place_in_matrix(layout.size, kCount);
  if (at.row >= layout.rows()) return;
  const Place to = layout.packed(at);
  store(y, to.offset, to.left, widen(load(static_cast<const float*>(padded) + at.offset, at.left)));
}

/// The queries of tokens `first` to `keys` in every group, against keys 0 to `keys`. A team takes one query.
struct Tile {
  FSDP_HOST_DEVICE int64_t queries() const { return (keys - first) * layout.members; }
  FSDP_HOST_DEVICE int64_t rows() const { return layout.groups() * queries(); }

  FSDP_DEVICE int64_t group() const { return team_row() / queries(); }
  FSDP_DEVICE int64_t token() const { return first + team_row() % queries() / layout.members; }
  FSDP_DEVICE int64_t member() const { return team_row() % layout.members; }
  /// In log_sum_exp and the dropout mask.
  FSDP_DEVICE int64_t row() const { return (group() * layout.members + member()) * layout.shape.length + token(); }
  /// How many keys the query sees: none if it is padding.
  FSDP_DEVICE int64_t visible() const { return token() < layout.shape.length ? token() + 1 : 0; }

  Layout layout;  // Of y.
  int64_t first, keys;
};

FSDP_DEVICE Floats<kCount> dropout_factors(const DropoutMask& mask, int64_t row, int64_t column) {
  if (mask.probability == 0) return generate<kCount>([](int) { return 1.0f; });
  return generate<kCount>([&](int i) { return math::dropout_factor(mask, row, static_cast<uint32_t>(column + i)); });
}

/// Writes the probabilities after dropout, with zeros for the masked keys.
FSDP_KERNEL softmax(call::Out probabilities, call::In scores, call::Attention c, Tile tile) {
  if (team_row() >= tile.rows()) return;
  const int64_t start = team_row() * tile.keys;
  const int64_t row = tile.row();
  const int64_t visible = tile.visible();
  const RowShare<float> share(as<float>(scores) + start, visible, -INFINITY);

  float peak = -FLT_MAX;
  const auto raise = [&](int64_t, const Pack<float>& s) { unroll<kCount>([&](int i) { peak = fmaxf(peak, s[i]); }); };
  for_each_pack(visible, raise, share);
  peak = team_reduce(peak, Max{});

  float sum = 0;
  const auto add = [&](int64_t, const Pack<float>& s) { unroll<kCount>([&](int i) { sum += __expf(s[i] - peak); }); };
  for_each_pack(visible, add, share);
  sum = team_reduce(sum, Sum{});
  if (threadIdx.x == 0 && visible > 0) c.log_sum_exp[row] = peak + logf(sum);

  const float inverse = visible > 0 ? 1 / sum : 0;
  const auto write = [&](int64_t column, const Pack<float>& s) {
    const Floats<kCount> kept = dropout_factors(c.mask, row, column);
    const auto probability = [&](int i) { return __expf(s[i] - peak) * inverse * kept[i]; };
    store(probabilities, start + column, tile.keys - column, generate<kCount>(probability));
  };
  for_each_pack(tile.keys, write, share);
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
  const int64_t start = team_row() * tile.keys;
  const int64_t row = tile.row();
  const int64_t visible = tile.visible();
  const RowShare<float> scores(as<float>(io.scores) + start, visible, -INFINITY);
  const RowShare<float> gradients(as<float>(io.dprobabilities) + start, visible);
  const float log_sum_exp = visible > 0 ? c.log_sum_exp[row] : 0;

  const int64_t output = tile.layout.packed_offset(tile.group(), tile.token(), tile.member());
  float expected = 0;
  for (int64_t i = threadIdx.x; visible > 0 && i < c.shape.head_size; i += blockDim.x) {
    expected = fmaf(static_cast<float>(as<T>(c.dy)[output + i]), static_cast<float>(as<T>(c.y)[output + i]), expected);
  }
  expected = team_reduce(expected, Sum{});

  const auto write = [&](int64_t column, const Pack<float>& s, const Pack<float>& g) {
    const Floats<kCount> kept = dropout_factors(c.mask, row, column);
    const Floats<kCount> p = generate<kCount>([&](int i) { return __expf(s[i] - log_sum_exp); });
    const int64_t left = tile.keys - column;
    store(as<T>(io.probabilities) + start + column, left, generate<kCount>([&](int i) { return p[i] * kept[i]; }));
    store(as<T>(io.dscores) + start + column, left,
          generate<kCount>([&](int i) { return p[i] * fmaf(g[i], kept[i], -expected); }));
  };
  for_each_pack(tile.keys, write, scores, gradients);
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

  /// A matrix for each group.
  Matrix all() const { return {memory_.data(), dtype_, layout_.size, layout_.length * layout_.members * layout_.size}; }
  Matrix of(const Tile& tile) const { return all().from(tile.first * layout_.members, 0); }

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
  Scores(const Queue& queue, const Layout& layout, DType dtype) : dtype_(dtype) {
    const int64_t numel = layout.rows() * std::min(kTileTokens, layout.length);
    raw_ = queue.scratch(numel * size_of(DType::kFloat32));
    if (dtype != DType::kFloat32) rounded_ = queue.scratch(numel * size_of(dtype));
  }

  call::In raw() const { return {raw_.data()}; }
  call::Out result() const { return {dtype_ == DType::kFloat32 ? raw_.data() : rounded_.data(), dtype_}; }
  Matrix raw(const Tile& tile) const { return {raw_.data(), DType::kFloat32, tile.keys, tile.queries() * tile.keys}; }
  Matrix result(const Tile& tile) const { return {result().data, dtype_, tile.keys, tile.queries() * tile.keys}; }

 private:
  DType dtype_;
  Block raw_, rounded_;
};

/// The three shapes of product in a tile.
struct TileProducts {
  /// [queries, keys] from [queries, D] and [keys, D].
  void to_scores(const Matrix& c, const Matrix& a, const Matrix& b, float factor = 1) const {
    queue.blas.multiply(queue, {c, a, b.transpose(), tile.queries(), tile.keys, size(), batch(), factor});
  }
  /// [queries, D] from [queries, keys] and [keys, D].
  void to_queries(const Matrix& c, const Matrix& a, const Matrix& b, float factor = 1) const {
    queue.blas.multiply(queue, {c, a, b, tile.queries(), size(), tile.keys, batch(), factor});
  }
  /// [keys, D] from [queries, keys] and [queries, D]. The last tile, which has every key, starts the sum.
  void to_keys(const Matrix& c, const Matrix& a, const Matrix& b, float factor = 1) const {
    const bool add = tile.keys < tile.layout.length;
    queue.blas.multiply(queue, {c, a.transpose(), b, tile.keys, size(), tile.queries(), batch(), factor, add});
  }

  int64_t size() const { return tile.layout.size; }
  int64_t batch() const { return tile.layout.groups(); }

  const Queue& queue;
  const Tile& tile;
};

/// From the last tile to the first.
template <class Body>
void for_each_tile(const Queue& queue, const Layout& layout, Body body) {
  for (int64_t first = round_up(layout.length, kTileTokens) - kTileTokens; first >= 0; first -= kTileTokens) {
    const Tile tile{layout, first, std::min(first + kTileTokens, layout.length)};
    body(tile, TileProducts{queue, tile});
  }
}

float scale_of(const call::AttentionShape& shape) { return 1 / std::sqrt(static_cast<float>(shape.head_size)); }

}  // namespace

void run_tiled(const Queue& queue, const call::Attention& c) {
  const Layout layout(c.shape, Role::kOutput);
  const Heads q(queue, {c.shape, Role::kQuery}, c.qkv);
  const Heads k(queue, {c.shape, Role::kKey}, c.qkv);
  const Heads v(queue, {c.shape, Role::kValue}, c.qkv);
  const Heads y(queue, layout, DType::kFloat32);
  const Scores p(queue, layout, c.qkv.dtype);
  for_each_tile(queue, layout, [&](const Tile& tile, const TileProducts& multiply) {
    multiply.to_scores(p.raw(tile), q.of(tile), k.all(), scale_of(c.shape));
    launch_rows(softmax, tile.rows(), tile.keys, DType::kFloat32, queue, p.result(), p.raw(), c, tile);
    multiply.to_queries(y.of(tile), p.result(tile), v.all());
  });
  y.join(queue, c.y);
}

void run_tiled(const Queue& queue, const call::AttentionBackward& c) {
  const Layout layout(c.shape, Role::kOutput);
  const float scale = scale_of(c.shape);
  const Heads q(queue, {c.shape, Role::kQuery}, c.qkv);
  const Heads k(queue, {c.shape, Role::kKey}, c.qkv);
  const Heads v(queue, {c.shape, Role::kValue}, c.qkv);
  const Heads dy(queue, layout, c.dy);
  const Heads dq(queue, {c.shape, Role::kQuery}, DType::kFloat32);
  const Heads dk(queue, {c.shape, Role::kKey}, DType::kFloat32);
  const Heads dv(queue, {c.shape, Role::kValue}, DType::kFloat32);
  const Scores p(queue, layout, c.qkv.dtype);
  const Scores ds(queue, layout, c.qkv.dtype);
  for_each_tile(queue, layout, [&](const Tile& tile, const TileProducts& multiply) {
    multiply.to_scores(p.raw(tile), q.of(tile), k.all(), scale);
    multiply.to_scores(ds.raw(tile), dy.of(tile), v.all());
    launch_rows(FSDP_BY_TYPE(softmax_backward)[c.qkv.dtype], tile.rows(), tile.keys, DType::kFloat32, queue,
                ScoreGradients{p.result(), p.raw(), ds.result(), ds.raw()}, c, tile);
    multiply.to_queries(dq.of(tile), ds.result(tile), k.all(), scale);
    multiply.to_keys(dk.all(), ds.result(tile), q.of(tile), scale);
    multiply.to_keys(dv.all(), p.result(tile), dy.of(tile));
  });
  for (const Heads* part : {&dq, &dk, &dv}) part->join(queue, c.dqkv);
}

void preload_attention() { preload(FSDP_BY_TYPE(split_heads), join_heads, softmax, FSDP_BY_TYPE(softmax_backward)); }

}  // namespace fsdp::kernels::cuda
