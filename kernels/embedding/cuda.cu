// The gradient needs no atomics: tokens are sorted by id and position, and one thread owns each pack of each row.
#include <utility>

#include "fsdp/core/error.h"
#include "kernels/cuda/pack.cuh"
#include "kernels/cuda/run.h"
#include "kernels/embedding/calls.h"
#include "kernels/embedding/workspace.h"

namespace fsdp::kernels::cuda {
namespace {

template <class T>
FSDP_KERNEL embedding(call::Embedding c) {
  const Place at = place_in_matrix(c.columns, kWidth<T>);
  if (at.row >= c.count) return;
  const int32_t id = c.ids[at.row];
  const bool known = id >= 0 && id < c.table_rows;
  const T* source = as<T>(c.table) + (known ? id * c.columns + at.column : 0);
  store(as<T>(c.y) + at.offset, at.left, widen(load(source, known ? at.left : 0, NAN)));
}

/// An id above its position, so that no two are equal.
using Token = uint64_t;

FSDP_DEVICE int32_t id_of(Token token) { return static_cast<int32_t>(token >> 32); }
FSDP_DEVICE int64_t position_of(Token token) { return static_cast<uint32_t>(token); }

FSDP_KERNEL make_tokens(Token* tokens, const int32_t* ids, int64_t count) {
  const int64_t i = thread_index();
  if (i < count) tokens[i] = Token{static_cast<uint32_t>(ids[i])} << 32 | static_cast<Token>(i);
}

constexpr int kMergeWays = 8;

/// Merges sorted runs of `length`, a power of two. A token's place is the number of smaller ones, which it finds by
/// bisecting all the runs at once.
FSDP_KERNEL merge_tokens(Token* merged, const Token* tokens, int64_t count, int64_t length) {
  if (thread_index() >= count) return;
  const Token token = tokens[thread_index()];
  const int64_t first = thread_index() & ~(length * kMergeWays - 1);
  const auto smaller = [&](int64_t i) { return i < count && tokens[i] < token; };
  auto bounds = generate<kMergeWays>([&](int way) { return first + way * length; });
  for (int64_t step = length / 2; step > 0; step /= 2) {
    unroll<kMergeWays>([&](int way) { bounds[way] += smaller(bounds[way] + step - 1) ? step : 0; });
  }
  int64_t place = first;
  unroll<kMergeWays>([&](int way) { place += bounds[way] + (smaller(bounds[way]) ? 1 : 0) - (first + way * length); });
  merged[place] = token;
}

Block sort_tokens(const Queue& queue, const int32_t* ids, int64_t count) {
  Block sorted = queue.scratch(count * int64_t{sizeof(Token)});
  Block spare = queue.scratch(count * int64_t{sizeof(Token)});
  const auto tokens = [](const Block& block) { return reinterpret_cast<Token*>(block.data()); };
  launch_threads(make_tokens, count, queue, tokens(sorted), ids, count);
  for (int64_t length = 1; length < count; length *= kMergeWays) {
    launch_threads(merge_tokens, count, queue, tokens(spare), tokens(sorted), count, length);
    std::swap(sorted, spare);
  }
  return sorted;
}

struct Gradient {
  call::EmbeddingBackward c;
  const Token* tokens;  // They are sorted.
  float* carries;       // A row for each span: its part of the sum for an id that began in an earlier one.

  FSDP_DEVICE bool has_id(int64_t i, int32_t id) const { return i >= 0 && i < c.count && id_of(tokens[i]) == id; }

  /// Sums a pack of dy from token `i` until its id or its span ends.
  template <class T>
  FSDP_DEVICE Floats<kWidth<T>> sum_from(int64_t i, const Place& at) const {
    const int32_t id = id_of(tokens[i]);
    Floats<kWidth<T>> sum{};
    for (const int64_t end = round_up(i + 1, kSpan); i < end && has_id(i, id); ++i) {
      const Pack<T> dy = load(as<T>(c.dy) + position_of(tokens[i]) * c.columns + at.column, at.left);
      unroll<kWidth<T>>([&](int j) { sum[j] += dy[j]; });
    }
    return sum;
  }
};

template <class T>
FSDP_KERNEL sum_carries(Gradient g) {
  const Place at = place_in_matrix(g.c.columns, kWidth<T>);
  const int64_t first = at.row * kSpan;
  if (first >= g.c.count || !g.has_id(first - 1, id_of(g.tokens[first]))) return;
  store(g.carries + at.offset, at.left, g.sum_from<T>(first, at));
}

/// The threads of each id's first token do the work.
template <class T>
FSDP_KERNEL add_to_table(Gradient g) {
  const Place at = place_in_matrix(g.c.columns, kWidth<T>);
  if (at.row >= g.c.count) return;
  const int32_t id = id_of(g.tokens[at.row]);
  if (id < 0 || id >= g.c.table_rows || id == g.c.padding || g.has_id(at.row - 1, id)) return;
  Floats<kWidth<T>> sum = g.sum_from<T>(at.row, at);
  for (int64_t span = at.row / kSpan + 1; g.has_id(span * kSpan, id); ++span) {
    const auto carry = load<float, kWidth<T>>(g.carries + span * g.c.columns + at.column, at.left);
    unroll<kWidth<T>>([&](int j) { sum[j] += carry[j]; });
  }
  store(g.c.dtable, id * g.c.columns + at.column, at.left, sum);
}

}  // namespace

void run(const Queue& queue, const call::Embedding& c) {
  launch_threads(FSDP_BY_TYPE(embedding)[c.y.dtype], c.count * packs_in(c.columns, c.y.dtype), queue, c);
}

void run(const Queue& queue, const call::EmbeddingBackward& c) {
  if (c.count > UINT32_MAX) throw Error("embedding_backward: a GPU takes under 2^32 ids at once; use smaller batches");
  const int64_t spans = ceil_div(c.count, kSpan);
  const int64_t packs = packs_in(c.columns, c.dy.dtype);
  const Block tokens = sort_tokens(queue, c.ids, c.count);
  const Block carries = queue.scratch(spans * c.columns * size_of(DType::kFloat32));
  const Gradient g{c, reinterpret_cast<Token*>(tokens.data()), reinterpret_cast<float*>(carries.data())};
  launch_threads(FSDP_BY_TYPE(sum_carries)[c.dy.dtype], spans * packs, queue, g);
  launch_threads(FSDP_BY_TYPE(add_to_table)[c.dy.dtype], c.count * packs, queue, g);
}

void load_embedding(KernelTable& table) {
  add_kernels(table, call::EmbeddingCalls());
  preload(FSDP_BY_TYPE(embedding), make_tokens, merge_tokens, FSDP_BY_TYPE(sum_carries), FSDP_BY_TYPE(add_to_table));
}

}  // namespace fsdp::kernels::cuda
